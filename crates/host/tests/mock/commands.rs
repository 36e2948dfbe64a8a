//! What the mock's commands do.

use longbus_wire::fabrics::{ConnectData, DISCOVERY_NQN, cc, csts, property};
use longbus_wire::feature::fid;
use longbus_wire::identify::{cns, nidt};
use longbus_wire::log::{DiscoveryHeader, GetLogPage};
use longbus_wire::opcode::{admin, fctype, nvm};
use longbus_wire::zerocopy::IntoBytes;
use longbus_wire::{Command, Status, text};

use super::{NQN, Seen, State, parse};

/// The result and the data for the host.
type Outcome = Result<(u64, Vec<u8>), Status>;

impl State {
    /// `None` leaves the command unanswered.
    pub fn execute(&mut self, Seen { qid, command }: Seen, data: &[u8]) -> Option<Outcome> {
        let value = |result: u64| Ok((result, Vec::new()));
        let outcome = match (command.fctype(), qid, command.opcode) {
            (Some(fctype), ..) => self.fabrics(fctype, command, data).and_then(value),
            (_, 1.., _) => self.block(command, data).map(|reply| (0, reply)),
            (.., admin::IDENTIFY) => Ok((0, self.identify(command))),
            (.., admin::GET_LOG_PAGE) => Ok((0, self.discovery_log(command))),
            (.., admin::SET_FEATURES) if command.cdw10 == u32::from(fid::NUMBER_OF_QUEUES) => {
                value(u64::from(self.io_queues - 1) * 0x1_0001)
            }
            (.., admin::SET_FEATURES | admin::KEEP_ALIVE) => value(0),
            (.., admin::ASYNC_EVENT_REQUEST) => value(self.event.take()?.into()),
            _ => Err(Status::INVALID_OPCODE),
        };
        Some(outcome.map(|(result, mut reply)| {
            if !reply.is_empty() {
                reply.resize(command.sgl.length.get() as usize, 0);
            }
            (result, reply)
        }))
    }

    fn fabrics(&mut self, fctype: u8, command: Command, data: &[u8]) -> Result<u64, Status> {
        Ok(match (fctype, command.cdw11.get()) {
            (fctype::CONNECT, _) => {
                let data: ConnectData = parse(data);
                self.connects.push((command.into(), data));
                if ![NQN, DISCOVERY_NQN].contains(&&*text::read(&data.subnqn)) {
                    return Err(Status::CONNECT_INVALID_PARAMETERS);
                }
                7
            }
            (fctype::PROPERTY_SET, _) => {
                self.cc = command.cdw12.get();
                0
            }
            (_, property::CAP) => u64::from(self.mqes) | 1 << 37,
            _ if self.cc & cc::SHUTDOWN != 0 => csts::SHUTDOWN_COMPLETE.into(),
            _ => (self.cc & cc::ENABLE).into(),
        })
    }

    fn identify(&self, command: Command) -> Vec<u8> {
        let nsid = command.nsid.get();
        match command.cdw10.to_bytes()[0] {
            cns::CONTROLLER => self.identity.as_bytes().into(),
            cns::NAMESPACE if self.namespace_ids.contains(&nsid) => {
                self.namespace.as_bytes().into()
            }
            cns::ACTIVE_NAMESPACES => {
                let above = self.namespace_ids.iter().filter(|&&id| id > nsid);
                above.chain(&[0]).flat_map(|id| id.to_le_bytes()).collect()
            }
            cns::DESCRIPTORS => {
                [&[nidt::CSI, 1, 0, 0, 0, nidt::UUID, 16, 0, 0], &[0xab; 16][..]].concat()
            }
            _ => vec![0],
        }
    }

    fn discovery_log(&mut self, command: Command) -> Vec<u8> {
        let offset = usize::try_from(GetLogPage::parse(&command).offset_bytes).unwrap();
        let mut header = DiscoveryHeader::default();
        header.genctr = self.generation.into();
        header.numrec = (self.entries.len() as u64).into();
        let part = [header.as_bytes(), self.entries.as_bytes()].concat().split_off(offset);
        if offset > 0 && self.log_changes > 0 {
            self.log_changes -= 1;
            self.generation += 1;
            self.entries.rotate_left(1);
        }
        part
    }

    fn block(&mut self, command: Command, data: &[u8]) -> Result<Vec<u8>, Status> {
        if command.opcode == nvm::FLUSH {
            return Ok(Vec::new());
        }
        let len = command.block_count() as usize * 512;
        assert!(self.identity.mdts == 0 || len <= 4096 << self.identity.mdts);
        assert_eq!(command.sgl.length.get() as usize, len);
        let start = usize::try_from(command.slba() * 512).unwrap();
        let blocks = self.disk.get_mut(start..start + len).ok_or(Status::LBA_OUT_OF_RANGE)?;
        match command.opcode {
            nvm::READ => return Ok(blocks.into()),
            nvm::WRITE if self.drop_writes => {}
            nvm::WRITE => blocks.copy_from_slice(data),
            _ => return Err(Status::INVALID_OPCODE),
        }
        Ok(Vec::new())
    }
}
