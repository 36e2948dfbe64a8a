//! The configuration of Linux's target, as nvmetcli saves it: a picture of its configfs tree.
//!
//! The keys are those of nvmetcli's `nvmet/nvme.py` and the kernel's `nvme/target/configfs.c`.

pub mod configfs;
mod hosts;
mod ports;
mod subsystems;
mod table;

use longbus_wire::fabrics::DISCOVERY_NQN;
use serde_json::Value;

use self::hosts::Hosts;
use self::table::Table;
use super::keys::KeyFolder;
use super::{Imported, Report};
use crate::error::Error;
use crate::model::{Discovery, Match, Model, Object};

pub fn read(
    saved: &Value,
    keys: Option<&KeyFolder>,
    report: &mut Report,
) -> Result<Imported, Error> {
    let mut root = Table::new(saved.clone())?;
    let mut model = Model::default();
    let ports = ports::read(root.list("ports")?, report);
    let mut hosts = Hosts::read(root.list("hosts")?, keys, report)?;
    for subsystem in root.list("subsystems")? {
        let what = format!("subsystem {}", subsystem["nqn"]);
        let added = subsystems::add(&mut model, &what, subsystem, &ports, &mut hosts, report);
        report.note(what, added);
    }
    hosts.finish(&mut model, report);
    let max_transfer_bytes = ports::add(&mut model, &ports, report);
    // A port's discovery log has only that port.
    let filter = [Match::Transport, Match::Address, Match::Service].into();
    model.add(Object::Discovery(Discovery { filter }))?;
    if let Some(nqn) = root.text("discovery.nqn")?.filter(|nqn| nqn != DISCOVERY_NQN) {
        let why = format!("discovery answers only to {DISCOVERY_NQN}; have hosts use that");
        report.lose(format!("discovery.nqn {nqn:?}"), why);
    }
    report.unknown("the top level", &root.unread());
    Ok(Imported { model, max_transfer_bytes })
}
