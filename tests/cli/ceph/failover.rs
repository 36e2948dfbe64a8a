//! A host that gives a path up at once, as after a reset, and goes on through a busy gateway.

use std::thread;
use std::time::Duration;

use longbus_host::Data;
use longbus_host::wire::Status;
use longbus_host::wire::opcode::nvm;
use rustix::process::Signal;

use crate::ceph::fencing::{queue_up, slow_gateway};
use crate::ceph::rig::{Gateway, Host, Image, eventually, status, while_busy};

/// As a host with several paths does, it repeats a write that fails for its path.
fn write(host: &mut Host, byte: u8) {
    eventually("the write is taken", || match host.write(byte) {
        Status::INTERNAL_PATH_ERROR => false,
        status => {
            assert_eq!(status, Status::SUCCESS);
            true
        }
    });
}

/// Starts a write of the first 64 KiB, whose data goes only when the host next waits.
fn start_large_write(host: &mut Host, byte: u8) {
    let command = host.namespace.command(nvm::WRITE, 0, 64 << 10).unwrap();
    host.queue.submit(command, Data::Out(vec![byte; 64 << 10]), 0).unwrap();
    host.queue.send().unwrap();
}

fn outcome(host: &mut Host) -> Status {
    host.queue.wait().unwrap().unwrap().status()
}

#[test]
#[ignore = "needs a cluster"]
fn an_old_write_in_librbd_lands_first_whether_or_not_its_gateway_sees_the_reset() {
    let image = Image::new("reset");
    let [slow, other] = [slow_gateway(&image), image.gateway()];
    for sees_reset in [true, false] {
        let [mut old_path, mut new_path] = [slow.host(1), other.host(1)];
        while_busy(other.host(2), || {
            queue_up(&mut old_path, 1);
            let _old_path = (!sees_reset).then_some(old_path);
            write(&mut new_path, 2);
            // librbd's limit keeps this behind the old writes.
            let Host { queue, namespace, .. } = &mut slow.host(3);
            queue.write(namespace, 4096, &[3; 512]).unwrap();
        });
        assert_eq!(new_path.read(0, 4096), [2; 4096]);
    }
    assert_eq!(image.ledger()["evictions"], 0);
}

#[test]
#[ignore = "needs a cluster"]
fn an_old_write_in_the_socket_of_a_gateway_that_pauses_does_not_land_last() {
    let image = Image::new("paused");
    let [paused, other] = [image.gateway(), image.gateway()];
    let [mut old_path, mut new_path] = [paused.host(1), other.host(1)];
    for byte in [10, 20, 30] {
        write(&mut old_path, byte);
        write(&mut new_path, byte);
        paused.freeze();
        old_path.send_write(byte + 1);
        thread::scope(|scope| {
            scope.spawn(|| write(&mut new_path, byte + 2));
            // Too short for anybody to take it for frozen.
            thread::sleep(Duration::from_millis(300));
            paused.signal(Signal::CONT);
        });
        outcome(&mut old_path);
        assert_eq!(new_path.read(0, 4096), [byte + 2; 4096]);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn an_old_write_whose_data_comes_late_is_failed_even_on_a_path_that_is_new() {
    let image = Image::new("belated");
    let [first, other] = [image.gateway(), image.gateway()];
    let mut new_path = other.host(1);
    // So far the host has no other path, which this gateway remembers.
    write(&mut new_path, 1);
    let mut old_path = first.host(1);
    start_large_write(&mut old_path, 2);
    write(&mut new_path, 3);
    assert_eq!(outcome(&mut old_path), Status::INTERNAL_PATH_ERROR);
    assert_eq!(new_path.read(0, 4096), [3; 4096]);
}

#[test]
#[ignore = "needs a cluster"]
fn other_blocks_and_other_hosts_are_left_alone() {
    let image = Image::new("apart");
    let [one, other] = [image.gateway(), image.gateway()];
    let [mut first_path, mut second_path] = [one.host(1), other.host(1)];
    start_large_write(&mut first_path, 1);
    let beside = second_path.queue.write(&second_path.namespace, 128, &[2; 512]);
    assert_eq!([status(beside), other.host(2).write(3)], [Status::SUCCESS; 2]);
    assert_eq!(outcome(&mut first_path), Status::SUCCESS);
}

#[test]
#[ignore = "needs a cluster"]
fn a_ledger_that_the_first_release_has_stored_is_marked_again() {
    let image = Image::new("unmarked");
    let _gateways: [Gateway; 2] = [image.gateway(), image.gateway()];
    let members = |ledger: &serde_json::Value| ledger["members"].as_object().unwrap().clone();
    eventually("both have claimed identifiers", || {
        members(&image.ledger()).values().all(|member| member["ids"][0].is_array())
    });
    let mut ledger = image.ledger();
    for member in ledger["members"].as_object_mut().unwrap().values_mut() {
        member.as_object_mut().unwrap().remove("answers_inquiries").unwrap();
    }
    ledger["revision"] = (ledger["revision"].as_u64().unwrap() + 1).into();
    image.replace_ledger(&ledger, "");
    eventually("both are marked", || {
        members(&image.ledger()).values().all(|member| member["answers_inquiries"] == true)
    });
}
