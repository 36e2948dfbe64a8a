//! Methods that tune parts of SPDK which have no counterpart here. Its saved files hold them.

use serde_json::Value;

use super::Method::{Change, Tuning};
use super::{Method, Params, keyring};
use crate::config::{Command, Error};
use crate::serve::Current;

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
    let match_any = |filter: &Value| filter == "match_any";
    params.unsupported(&["admin_cmd_passthru"])?;
    params.only("discovery_filter", match_any)?;
    params
        .only("discovery_filters", |all| all.as_array().is_some_and(|a| a.iter().all(match_any)))?;
    params.only("dup_host_policy", |policy| policy == "allow")?;
    params.tuning(&["poll_groups_mask", "acceptor_poll_rate"]);
    keyring::set_policy(&current.model, params)
}
