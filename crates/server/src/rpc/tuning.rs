//! Methods that tune parts of SPDK which have no counterpart here. Its saved files hold them.

use super::Method::{Change, Tuning};
use super::{Method, Params, keyring};
use crate::current::Current;
use crate::error::Error;
use crate::model::{Command, Discovery, Match, Object};

const IGNORE: Method = Tuning(|_| Ok(()));

pub const METHODS: &[(&str, Method)] = &[
    ("accel_set_options", IGNORE),
    ("bdev_iscsi_set_options", IGNORE),
    ("bdev_nvme_set_hotplug", Tuning(|params| params.unsupported(&["enable"]))),
    ("bdev_nvme_set_options", IGNORE),
    ("bdev_raid_set_options", IGNORE),
    ("bdev_set_options", IGNORE),
    ("bdev_wait_for_examine", IGNORE),
    ("framework_set_scheduler", IGNORE),
    ("fsdev_set_opts", IGNORE),
    ("iobuf_set_options", IGNORE),
    ("iscsi_set_options", IGNORE),
    ("nvmf_set_config", Change(set_config)),
    ("nvmf_set_crdt", IGNORE),
    ("nvmf_set_max_subsystems", IGNORE),
    ("sock_impl_set_options", IGNORE),
    ("sock_set_default_impl", Tuning(|params| params.only("impl_name", |name| name != "ssl"))),
];

fn set_config(current: &Current, params: &mut Params) -> Result<Command, Error> {
    params.unsupported(&["admin_cmd_passthru"])?;
    let filter: Option<String> = params.optional("discovery_filter")?;
    let filters =
        params.optional::<Vec<String>>("discovery_filters")?.or(filter.map(|it| vec![it]));
    let discovery = filters.as_deref().map(discovery).transpose()?;
    params.only("dup_host_policy", |policy| policy == "allow")?;
    params.tuning(&["poll_groups_mask", "acceptor_poll_rate"]);
    let policy = keyring::policy(&current.model, params)?;
    Ok(Command::Set(discovery.into_iter().chain([policy]).collect()))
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
