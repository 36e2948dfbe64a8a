//! The client of `ibv_rc_pingpong`, `ibv_uc_pingpong` and `ibv_ud_pingpong`.
//!
//! Those servers send from the buffer that they received into, so each reply must equal the ping.

use std::io::Write;

use longbus_verbs::{
    Access, Buffer, CompletionQueue, Destination, GRH_BYTES, Opcode, Request, Transport,
};

use crate::{PSN, Result, Run, check, completions, gid};

const QKEY: u32 = 0x1111_1111;

pub fn run(run: &mut Run, test: &str) -> Result {
    let (transport, header) = match test {
        "rc" => (Transport::Rc, 0),
        "uc" => (Transport::Uc, 0),
        _ => (Transport::Ud, GRH_BYTES),
    };
    let domain = run.domain.clone();
    let device = run.domain.device().clone();
    let mut queue = CompletionQueue::<Buffer>::new(&device, 4096)?;
    let pair = domain.queue_pair(transport).qkey(QKEY).build(&mut queue)?;

    let ours = u128::from_be_bytes(device.gid().0);
    let theirs = run.swap_fields(&format!("0000:{:06x}:{PSN:06x}:{ours:032x}", pair.number()))?;
    let &[_, number, psn, address] = &theirs[..] else { return Err("a strange greeting".into()) };
    run.stream.write_all(b"done\0")?;
    let mut peer = device.peer(gid(address), number.try_into()?)?;
    peer.send_psn = PSN;
    peer.receive_psn = psn.try_into()?;
    peer.ack_timeout = 18;
    let address = domain.address_handle(&peer.path)?;
    let destination = Destination { address, number: peer.number, qkey: QKEY };
    if transport != Transport::Ud {
        pair.connect(&peer)?;
    }

    for round in 0..run.count {
        let mut reply = Buffer::new(header + 2 * run.size)?;
        let _region = domain.register(reply.region(), Access::LOCAL_WRITE)?;
        let mut ping = reply.split_to(run.size);
        let pattern: Vec<u8> = (1..=251).cycle().skip(round).take(run.size).collect();
        ping.copy_from_slice(&pattern);
        pair.receive(&mut queue, 0, reply)?;
        match transport {
            Transport::Ud => pair.send(&mut queue, &destination, ping)?,
            _ => pair.post(&mut queue, Request::send(ping))?,
        }
        let mut done = Vec::new();
        while done.len() < 2 {
            done.extend(completions(&mut queue)?);
        }
        let reply = done.iter().find(|done| done.opcode == Opcode::Receive).ok_or("no reply")?;
        check(reply.payload[header..reply.len] == pattern, "the reply differs from the ping")?;
    }
    Ok(())
}
