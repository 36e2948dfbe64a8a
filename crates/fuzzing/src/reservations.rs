//! Stored reservations into a new namespace, which a registered host then uses.

use std::io;
use std::sync::Arc;

use longbus_block::Record;
use longbus_conformance::tcp::Tcp;
use longbus_conformance::{DISK_BYTES, Data, Identity, Model, NQN, Rig, blocks, reservation};
use longbus_target::NamespaceOptions;
use longbus_wire::Command;
use longbus_wire::opcode::nvm;
use serde_json::json;
use uuid::Uuid;

use crate::target::reset_on_close;
use crate::{Harness, mutate_json};

/// The harness.
pub const HARNESS: Harness = Harness { run, seeds, mutate: mutate_json };

const NAMESPACE: Uuid = Uuid::from_u128(7);

/// It forgets every change.
#[derive(Debug)]
struct Stored(Vec<u8>);

impl Record for Stored {
    fn load(&self) -> io::Result<Vec<u8>> {
        Ok(self.0.clone())
    }

    fn update(&self, change: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>) -> io::Result<()> {
        change(&self.0);
        Ok(())
    }
}

fn run(input: &[u8]) {
    successes(input);
}

/// Returns how many commands succeeded.
fn successes(stored: &[u8]) -> usize {
    let (mut rig, mut options) = (Rig::new(Tcp::default()), NamespaceOptions::default());
    options.uuid = Some(NAMESPACE);
    options.reservation_record = Some(Arc::new(Stored(stored.into())));
    if rig.target.add_namespace(NQN, Model::new(DISK_BYTES), &options).is_err() {
        return 0;
    }
    let host = rig.host_as(Identity::numbered(1));
    [host.admin, host.io].into_iter().for_each(|queue| reset_on_close(&mut rig, queue));
    let mut report = Command::new(nvm::RESERVATION_REPORT, 0);
    (report.cdw10, report.cdw11) = (127.into(), 1.into());
    let commands = [
        (report, Data::In(512)),
        (blocks(nvm::READ, 0, 512), Data::In(512)),
        reservation(nvm::RESERVATION_ACQUIRE, 2, 1, &[1, 2]),
        reservation(nvm::RESERVATION_RELEASE, 0, 1, &[1]),
        reservation(nvm::RESERVATION_REGISTER, 1, 0, &[1, 0]),
    ];
    let run = |(mut command, data): (Command, Data)| {
        command.nsid.set(2);
        rig.call(host.io, command, data).status().is_success()
    };
    commands.into_iter().map(run).map(usize::from).sum()
}

fn seeds() -> Vec<Vec<u8>> {
    let [own, other] = [1, 2].map(|byte| Uuid::from_bytes([byte; 16]).to_string());
    let seed = |rtype: u8| {
        let state = json!({
            "version": 1, "namespace": NAMESPACE.to_string(), "sequence": 3, "generation": 2,
            "persist": true, "registrants": { &own: 1, &other: 2 },
            "held": { "rtype": rtype, "holder": other }, "last": [other, "acquire"],
        });
        state.to_string().into()
    };
    [1, 4, 5].map(seed).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_stored_state_harms_a_namespace() {
        let first = String::from_utf8(seeds().remove(0)).unwrap();
        assert_eq!(successes(first.as_bytes()), 5);
        successes(first.replace(":3,", &format!(":{},", u64::MAX)).as_bytes());
        HARNESS.run_seeded(60);
    }
}
