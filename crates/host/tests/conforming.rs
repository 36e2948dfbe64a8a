//! The host against a target that keeps the rules, in every way that they allow.

pub mod mock;

use std::time::{Duration, Instant};

use longbus_host::{Controller, Data, Error, Options, Payload, discover};
use longbus_wire::fabrics::cc;
use longbus_wire::log::DiscoveryEntry;
use longbus_wire::opcode::{admin, nvm};
use longbus_wire::{Command, Sgl, Status, text};
use mock::{Mock, NQN, State};

fn connect(mock: &Mock, configure: impl FnOnce(&mut Options)) -> Controller {
    let mut options = Options::new();
    configure(&mut options);
    Controller::connect(&mock.address, NQN, &options).unwrap()
}

fn random_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

#[test]
fn data_survives_every_combination_of_transport_parameters() {
    for seed in 0..60 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mock = Mock::start(|target| {
            target.cpda = rng.choice([0, 2, 31]).unwrap();
            target.max_h2c_bytes = rng.choice([4096, 5000, 1 << 20]).unwrap();
            target.r2t_bytes = rng.choice([512, 10_000, u32::MAX]).unwrap();
            target.c2h_bytes = rng.choice([100, 30_000, usize::MAX]).unwrap();
            target.write_bytes = rng.choice([61, 4099, usize::MAX]).unwrap();
            target.identity.mdts = rng.choice([0, 1, 5]).unwrap();
        });
        let mut controller = connect(&mock, |options| {
            options.header_digest = rng.bool();
            options.data_digest = rng.bool();
            options.disable_flow_control = rng.bool();
            options.data_alignment_bytes = rng.choice([4, 12, 128]).unwrap();
        });
        let (namespace, mut queue) =
            (controller.namespace(1).unwrap(), controller.io_queue(4).unwrap());
        for len in [512, 4096, 4608, 140 << 10] {
            let (bytes, mut back) = (random_bytes(&mut rng, len), vec![0; len]);
            queue.write(&namespace, 3, &bytes).unwrap();
            assert!(mock.state().disk[1536..][..len] == bytes, "seed {seed}");
            queue.read(&namespace, 3, &mut back).unwrap();
            assert!(back == bytes, "seed {seed}");
            let len = namespace.max_transfer_bytes.min(len.try_into().unwrap());
            let read = namespace.command(nvm::READ, 0, len as usize).unwrap();
            let done = queue.execute(read, Data::Discard(len)).unwrap().success().unwrap();
            assert_eq!(done.implied, !controller.flow_control());
        }
    }
}

#[test]
fn a_full_queue_outruns_the_socket_and_keeps_every_byte() {
    let mock = Mock::start(|target| target.identity.ioccsz = (4 + 2048).into());
    let mut controller = connect(&mock, |options| options.data_digest = true);
    let mut queue = controller.io_queue(500).unwrap();
    assert_eq!(queue.depth(), 127);
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..3 {
        let disk = random_bytes(&mut rng, 127 << 15);
        for (index, part) in (0..).zip(disk.chunks(32 << 10)) {
            let data =
                if rng.bool() { Data::Out(part.into()) } else { Data::Shared(Payload::new(part)) };
            queue.submit(Command::blocks(nvm::WRITE, 1, index * 64, 63), data, index).unwrap();
        }
        let extra = queue.submit(Command::new(nvm::FLUSH, 1), Data::None, 0);
        assert!(matches!(extra, Err(Error::QueueFull)));
        let finished = std::iter::from_fn(|| queue.wait().unwrap());
        assert!(finished.map(|done| done.success().unwrap().tag).eq(0..127));
        assert!(mock.state().disk[..disk.len()] == disk);
    }
}

#[test]
fn data_goes_in_the_capsule_only_when_both_sides_allow() {
    let cases = [
        // (case, IOCCSZ, ICDOFF, our limit, expected)
        ("it just fits", 260, 0, u32::MAX, Sgl::IN_CAPSULE),
        ("the capsule is too small", 259, 0, u32::MAX, Sgl::TRANSPORT),
        ("it would need an offset", 512, 1, u32::MAX, Sgl::TRANSPORT),
        ("we would rather not", 260, 0, 4095, Sgl::TRANSPORT),
    ];
    for (case, ioccsz, icdoff, limit, expected) in cases {
        let mock = Mock::start(|target| {
            target.identity.ioccsz = ioccsz.into();
            target.identity.icdoff = icdoff.into();
        });
        let mut controller = connect(&mock, |options| options.max_in_capsule_bytes = limit);
        let namespace = controller.namespace(1).unwrap();
        controller.io_queue(1).unwrap().write(&namespace, 0, &[1; 4096]).unwrap();
        assert_eq!(mock.state().io(nvm::WRITE)[0].sgl.identifier, expected, "{case}");
    }
}

#[test]
fn a_failed_command_leaves_the_queue_usable() {
    let mock = Mock::start(|_| {});
    let mut controller = connect(&mock, |_| {});
    let (namespace, mut queue) =
        (controller.namespace(1).unwrap(), controller.io_queue(1).unwrap());
    let past_the_end = queue.read(&namespace, namespace.block_count, &mut [0; 512]);
    assert!(matches!(past_the_end, Err(Error::Status(Status::LBA_OUT_OF_RANGE))));
    assert!(matches!(queue.write(&namespace, 0, &[0; 513]), Err(Error::Argument(_))));
    queue.flush(&namespace).unwrap();
    assert_eq!(mock.state().io(nvm::FLUSH).len(), 1);
    let unknown = controller.admin(Command::new(0xc0, 0), Data::None).unwrap();
    assert_eq!(unknown.status(), Status::INVALID_OPCODE);
}

#[test]
fn queues_join_the_controller_within_its_limits_and_shutdown_is_orderly() {
    let mock = Mock::start(|target| (target.io_queues, target.identity.maxcmd) = (2, 16.into()));
    let mut controller = connect(&mock, |options| {
        options.host_nqn = "nqn.2026-01.com.example:me".into();
        (options.host_id, options.controller_id) = (Some([9; 16]), 7);
        options.keep_alive_timeout = Duration::from_secs(77);
    });
    let _queues = [controller.io_queue(8).unwrap(), controller.io_queue(64).unwrap()];
    assert!(controller.io_queue(8).unwrap_err().to_string().contains("no more I/O queues"));
    controller.shutdown().unwrap();
    let state = mock.state();
    let sizes = state.connects.iter().map(|(c, _)| (c.qid.get(), c.sqsize.get(), c.kato.get()));
    assert!(sizes.eq([(0, 31, 77_000), (1, 8, 0), (2, 16, 0)]));
    for (_, data) in &state.connects {
        assert_eq!((data.hostid, data.cntlid.get()), ([9; 16], 7));
        assert_eq!(text::read(&data.hostnqn), "nqn.2026-01.com.example:me");
    }
    assert_eq!(state.cc, cc::ENABLE | cc::ENTRY_SIZES | cc::SHUTDOWN_NORMAL);
}

#[test]
fn namespaces_are_listed_across_pages_and_described() {
    let mock = Mock::start(|target| target.namespace_ids = (1..=2048).map(|n| n * 3).collect());
    let controller = connect(&mock, |_| {});
    let ids = controller.namespace_ids().unwrap();
    assert_eq!(ids, mock.state().namespace_ids);
    let namespace = controller.namespace(3).unwrap();
    assert_eq!((namespace.size_bytes(), namespace.max_transfer_bytes), (4 << 20, 128 << 10));
    assert_eq!((namespace.uuid, namespace.nguid), (Some([0xab; 16]), None));
    assert!(controller.namespace(4).unwrap_err().to_string().contains("no active namespace"));
}

#[test]
fn a_discovery_log_that_changes_is_read_again() {
    let with_changes = |log_changes| {
        Mock::start(|target| {
            target.entries = vec![DiscoveryEntry::default(); 10];
            (0..).zip(&mut target.entries).for_each(|(id, entry)| entry.portid = id.into());
            target.log_changes = log_changes;
        })
    };
    let mock = with_changes(2);
    let log = discover(&mock.address, &Options::new()).unwrap();
    assert_eq!((log.generation, &log.entries), (3, &mock.state().entries));
    let error = discover(&with_changes(u32::MAX).address, &Options::new()).unwrap_err();
    assert!(error.to_string().contains("keeps changing"));
}

fn count(state: &State, opcode: u8) -> usize {
    state.seen.iter().filter(|seen| seen.command.opcode == opcode).count()
}

#[test]
fn an_idle_controller_keeps_itself_alive_unless_told_not_to() {
    let [talkative, silent] = [true, false].map(|send| {
        let mock = Mock::start(|_| {});
        let controller = connect(&mock, |options| {
            options.keep_alive_timeout = Duration::from_millis(30);
            options.send_keep_alive = send;
        });
        (mock, controller)
    });
    let started = Instant::now();
    while count(&talkative.0.state(), admin::KEEP_ALIVE) < 5 {
        assert!(started.elapsed() < Duration::from_secs(20));
        std::thread::sleep(Duration::from_millis(5));
    }
    talkative.1.check().unwrap();
    assert_eq!(count(&silent.0.state(), admin::KEEP_ALIVE), 0);
}

#[test]
fn one_event_request_stays_open_past_the_timeout() {
    let mock = Mock::start(|target| target.event = Some(0x04_00_02));
    let controller = connect(&mock, |options| options.timeout = Duration::from_secs(1));
    controller.enable_events(1 << 8).unwrap();
    assert_eq!(mock.state().seen.last().unwrap().command.cdw11, 1 << 8);
    let event = controller.next_event(Duration::MAX).unwrap().unwrap();
    assert_eq!((event.kind, event.information, event.log_page), (2, 0, 4));
    for millis in [0, 1500] {
        assert_eq!(controller.next_event(Duration::from_millis(millis)).unwrap(), None);
    }
    controller.namespace(1).unwrap();
    assert_eq!(count(&mock.state(), admin::ASYNC_EVENT_REQUEST), 2);
}
