//! Methods that tune parts of SPDK which have no counterpart here. Its saved files hold them.

use longbus_api::calls::SetConfig;

use super::keyring;
use super::method::{Method, Scope};
use crate::error::Error;
use crate::model::{Command, Discovery, Match, Object};

const IGNORED: &[&str] = &[
    "accel_set_options",
    "bdev_iscsi_set_options",
    "bdev_nvme_set_options",
    "bdev_raid_set_options",
    "bdev_set_options",
    "bdev_wait_for_examine",
    "framework_set_scheduler",
    "fsdev_set_opts",
    "iobuf_set_options",
    "iscsi_set_options",
    "nvmf_set_crdt",
    "nvmf_set_max_subsystems",
    "sock_impl_set_options",
];

pub fn methods() -> Vec<Method> {
    let mut methods: Vec<_> = IGNORED.iter().map(|name| Method::ignored(name)).collect();
    methods.extend([
        Method::ignored("bdev_nvme_set_hotplug").besides(|params| params.unsupported(&["enable"])),
        Method::ignored("sock_set_default_impl")
            .besides(|params| params.only("impl_name", |name| name != "ssl")),
        Method::change(set_config).besides(|params| {
            params.tuning(&["poll_groups_mask", "acceptor_poll_rate"]);
            params.unsupported(&["admin_cmd_passthru"])?;
            params.only("dup_host_policy", |policy| policy == "allow")
        }),
    ]);
    methods
}

fn set_config(scope: &Scope<'_>, mut call: SetConfig) -> Result<Command, Error> {
    let filters = call.discovery_filters.take().or(call.discovery_filter.take().map(|it| vec![it]));
    let discovery = filters.as_deref().map(discovery).transpose()?;
    Ok(Command::Set(discovery.into_iter().chain([keyring::policy(&scope.model, call)]).collect()))
}

/// Each filter is `match_any`, or some of `transport`, `address` and `svcid` with commas between.
fn discovery(filters: &[String]) -> Result<Object, Error> {
    let words = filters.iter().flat_map(|it| it.split(',')).filter(|word| *word != "match_any");
    let filter = words.map(|word| Match::try_from(word.to_owned())).collect::<Result<_, _>>();
    let filter = filter.map_err(|cause| Error::invalid(cause).at("discovery_filter"))?;
    Ok(Object::Discovery(Discovery { filter }))
}

pub fn filter_text(discovery: &Discovery) -> String {
    let words = discovery.filter.iter().map(|one| match one {
        Match::Transport => "transport",
        Match::Address => "address",
        Match::Service => "svcid",
    });
    let text = words.collect::<Vec<_>>().join(",");
    if text.is_empty() { "match_any".to_owned() } else { text }
}
