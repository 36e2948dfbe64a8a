//! The host against a target that breaks the rules.

pub mod mock;

use std::net::TcpListener;
use std::time::{Duration, Instant};

use longbus_host::{Controller, Data, Error, Options, Result, discover};
use longbus_wire::log::DiscoveryEntry;
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::tcp::{Fatal, Framing, kind};
use longbus_wire::{Address, Command, Status};
use mock::{Mock, NQN, State};

type Change = fn(&mut Vec<u8>);

/// Changes each PDU of one type that is sent for a Read or Write.
fn spoiling(pdu_type: u8, change: Change) -> Mock {
    Mock::start(|target| {
        target.tamper = Box::new(move |seen, pdu| {
            let block = matches!(seen.command.opcode, nvm::READ | nvm::WRITE);
            if seen.qid > 0 && block && pdu[0] == pdu_type {
                change(pdu);
            }
        });
    })
}

fn write_and_read(mock: &Mock, options: &Options) -> Result<()> {
    let mut controller = Controller::connect(&mock.address, NQN, options)?;
    controller.namespace_ids()?;
    let (namespace, mut queue) = (controller.namespace(1)?, controller.io_queue(4)?);
    queue.write(&namespace, 0, &[7; 8192])?;
    queue.read(&namespace, 0, &mut [0; 8192])?;
    controller.shutdown()
}

fn impatient(millis: u64) -> Options {
    let mut options = Options::new();
    options.timeout = Duration::from_millis(millis);
    options
}

#[test]
fn bad_framing_is_named_to_the_caller_and_to_the_target() {
    let cases: [(&str, u8, Change, Fatal); 13] = [
        ("unknown type", kind::R2T, |pdu| pdu[0] = 0x55, Fatal::InvalidField(0)),
        ("a host's PDU", kind::R2T, |pdu| pdu[0] = kind::H2C_DATA, Fatal::InvalidField(0)),
        ("second ICResp", kind::R2T, |pdu| pdu[0] = kind::IC_RESP, Fatal::Sequence),
        ("huge response", kind::CAPSULE_RESP, |pdu| pdu[7] = 0xff, Fatal::InvalidField(4)),
        ("idle command", kind::CAPSULE_RESP, |pdu| pdu[20] = 3, Fatal::InvalidField(20)),
        ("no such command", kind::C2H_DATA, |pdu| pdu[9] = 0xff, Fatal::InvalidField(8)),
        ("R2T past the end", kind::R2T, |pdu| pdu[16] = 4, Fatal::OutOfRange),
        ("R2T with a gap", kind::R2T, |pdu| pdu[12] = 4, Fatal::OutOfRange),
        ("empty R2T", kind::R2T, |pdu| pdu[17] = 0, Fatal::InvalidField(16)),
        ("data past the end", kind::C2H_DATA, |pdu| pdu[19] = 0xff, Fatal::OutOfRange),
        ("lengths disagree", kind::C2H_DATA, |pdu| pdu[7] = 0xff, Fatal::InvalidField(16)),
        ("success but not last", kind::C2H_DATA, |pdu| pdu[1] = 8, Fatal::InvalidField(1)),
        (
            "R2T for a read",
            kind::C2H_DATA,
            |pdu| drop(pdu.splice(..8, [kind::R2T, 0, 24, 0, 24, 0, 0, 0])),
            Fatal::Sequence,
        ),
    ];
    for (case, pdu_type, change, expected) in cases {
        let mock = spoiling(pdu_type, change);
        let error = write_and_read(&mock, &Options::new()).unwrap_err();
        assert!(matches!(error, Error::Protocol(fatal) if fatal == expected), "{case}: {error}");
        // With nothing else in flight, no reset can overtake the termination request.
        let started = Instant::now();
        while pdu_type == kind::R2T && mock.state().termination != Some(expected) {
            assert!(started.elapsed() < Duration::from_secs(20), "{case}");
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

#[test]
fn success_without_the_data_is_never_believed() {
    let error = write_and_read(&spoiling(kind::C2H_DATA, Vec::clear), &Options::new()).unwrap_err();
    assert!(error.to_string().contains("without moving all"), "{error}");
    let skip_the_data = spoiling(kind::R2T, |pdu| {
        pdu[0] = kind::CAPSULE_RESP;
        pdu[8..].fill(0);
    });
    let error = write_and_read(&skip_the_data, &Options::new()).unwrap_err();
    assert!(error.to_string().contains("without moving all"), "{error}");
}

#[test]
fn a_refusal_that_overtakes_the_data_waits_for_it_to_be_sent() {
    let mock = spoiling(kind::R2T, |pdu| {
        let refusal = [kind::CAPSULE_RESP, 0, 24, 0, 24, 0, 0, 0];
        pdu.extend([&refusal[..], &[0; 14], &[4, 0]].concat());
    });
    let error = write_and_read(&mock, &Options::new()).unwrap_err();
    assert!(matches!(error, Error::Status(Status::INVALID_FIELD)), "{error}");
}

#[test]
fn a_flood_of_tiny_r2ts_is_cut_short() {
    let mock = spoiling(kind::R2T, |pdu| {
        let r2t = |n: u32| [&pdu[..12], &(n * 4).to_le_bytes(), &[4, 0, 0, 0, 0, 0, 0, 0]].concat();
        *pdu = (0..100).flat_map(r2t).collect();
    });
    let error = write_and_read(&mock, &Options::new()).unwrap_err();
    assert!(matches!(error, Error::Protocol(Fatal::LimitExceeded)), "{error}");
}

#[test]
fn digests_catch_changed_bytes() {
    let mut options = Options::new();
    options.header_digest = true;
    options.data_digest = true;
    let error = write_and_read(&spoiling(kind::C2H_DATA, |pdu| pdu[22] ^= 1), &options);
    assert!(matches!(error, Err(Error::Protocol(Fatal::HeaderDigest(_)))));

    let mock = spoiling(kind::C2H_DATA, |pdu| pdu[400] ^= 1);
    let mut controller = Controller::connect(&mock.address, NQN, &options).unwrap();
    let mut queue = controller.io_queue(1).unwrap();
    for nlb in [0, 255] {
        let len = (u32::from(nlb) + 1) * 512;
        for data in [Data::In(vec![0; len as usize]), Data::Discard(len)] {
            let done = queue.execute(Command::blocks(nvm::READ, 1, 0, nlb), data).unwrap();
            assert_eq!(done.status(), Status::TRANSIENT_TRANSPORT_ERROR);
        }
    }
}

#[test]
fn the_targets_reason_for_ending_is_reported() {
    let mock = spoiling(kind::R2T, |pdu| {
        pdu.clear();
        Framing::put_termination(pdu, kind::C2H_TERM_REQ, Fatal::OutOfRange, &[0; 24]);
    });
    let error = write_and_read(&mock, &Options::new()).unwrap_err();
    assert!(matches!(error, Error::Terminated(Fatal::OutOfRange)), "{error}");
}

#[test]
fn silence_times_out_at_every_stage() {
    let mute = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = Address::new("tcp", mute.local_addr().unwrap());
    assert!(matches!(discover(&address, &impatient(50)), Err(Error::Timeout(_))));

    let never_ready = Mock::start(|target| {
        target.tamper = Box::new(|seen, pdu| pdu[8] &= !u8::from(seen.command.cdw11 == 0x1c));
    });
    let no_response = spoiling(kind::CAPSULE_RESP, Vec::clear);
    let half_the_data = spoiling(kind::C2H_DATA, |pdu| pdu.truncate(4000));
    for mock in [never_ready, no_response, half_the_data] {
        assert!(matches!(write_and_read(&mock, &impatient(200)), Err(Error::Timeout(_))));
    }
}

#[test]
fn a_refused_keep_alive_ends_the_admin_queue() {
    let mock = Mock::start(|target| {
        target.tamper =
            Box::new(|seen, pdu| pdu[22] |= 4 * u8::from(seen.command.opcode == admin::KEEP_ALIVE));
    });
    let mut options = Options::new();
    options.keep_alive_timeout = Duration::from_millis(300);
    let error = Controller::connect(&mock.address, NQN, &options)
        .and_then(|controller| controller.next_event(Duration::from_secs(20)));
    assert!(matches!(error, Err(Error::Status(Status::INVALID_FIELD))), "{error:?}");
}

#[test]
fn impossible_parameters_are_refused() {
    type Spoil = fn(&mut State);
    let cases: [(Spoil, &str); 9] = [
        (|target| target.digests = 0, "declined to use digests"),
        (|target| target.max_h2c_bytes = 0, "at byte 12"),
        (|target| target.mqes = 0, "allows no commands"),
        (|target| target.namespace.lbaf[0].lbads = 200, "impossible block size"),
        (|target| target.namespace.nsze = u64::MAX.into(), "impossible block size or capacity"),
        (|target| target.namespace.lbaf[0].lbads = 20, "larger than its largest transfer"),
        (|target| target.namespace.lbaf[0].ms = 8.into(), "metadata is not supported"),
        (|target| target.namespace_ids = vec![1, 5, 2], "out of order"),
        (|target| target.namespace_ids = (1..70_000).collect(), "more than 65,536"),
    ];
    let mut options = Options::new();
    options.data_digest = true;
    for (spoil, expected) in cases {
        let error = write_and_read(&Mock::start(spoil), &options).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_endless_discovery_log_is_refused_unread() {
    let mock = Mock::start(|target| {
        target.entries = vec![DiscoveryEntry::default()];
        target.tamper = Box::new(|seen, pdu| {
            if seen.command.opcode == admin::GET_LOG_PAGE && pdu[0] == kind::C2H_DATA {
                pdu[32..40].fill(0xff);
            }
        });
    });
    let error = discover(&mock.address, &Options::new()).unwrap_err();
    assert!(error.to_string().contains("more than 65,536"), "{error}");
}

#[test]
fn a_demand_for_authentication_is_refused_by_name() {
    let mock = Mock::start(|target| {
        target.tamper = Box::new(|_, pdu| pdu[10] |= 2 * u8::from(pdu[0] == kind::CAPSULE_RESP));
    });
    let error = write_and_read(&mock, &Options::new()).unwrap_err();
    assert!(error.to_string().starts_with("authentication"), "{error}");
}

#[test]
fn no_changed_header_byte_causes_a_panic_or_a_hang() {
    let failures = (0..200).filter(|&seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut countdown = rng.i32(0..22);
        let mock = Mock::start(|target| {
            target.disk.truncate(8192);
            target.disk.shrink_to_fit();
            target.tamper = Box::new(move |_, pdu| {
                if countdown == 0 {
                    pdu[rng.usize(..24)] = rng.u8(..);
                }
                countdown -= 1;
            });
        });
        write_and_read(&mock, &impatient(200)).is_err()
    });
    assert!(failures.count() > 50);
}
