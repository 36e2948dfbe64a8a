//! The calls that report on I/O, queues and transports: SPDK's members, with true values.

use crate::harness::Folder;
use longbus_host::Data;
use longbus_host::wire::opcode::nvm;
use longbus_host::wire::zerocopy::IntoBytes;
use longbus_host::wire::{Command, DsmRange};
use serde_json::{Value, json};

use crate::harness::NQN;
use crate::manage::hosts::{addresses, serve_file};
use crate::manage::toml;

fn assert_members(object: &Value, names: &str) {
    let mut expected: Vec<_> = names.split(' ').collect();
    expected.sort_unstable();
    assert_eq!(object.as_object().unwrap().keys().collect::<Vec<_>>(), expected);
}

#[test]
fn iostat_counts_each_kind_of_command_of_each_disk() {
    let folder = Folder::new();
    let server = serve_file(&folder, &toml(&["mem:1M", "null:1M"]));
    let mut controller = server.connect();
    let (one, mut queue) = (controller.namespace(1).unwrap(), controller.io_queue(8).unwrap());
    (0..2).for_each(|_| queue.write(&one, 0, &[1; 4096]).unwrap());
    (0..3).for_each(|_| queue.read(&one, 0, &mut [0; 512]).unwrap());
    queue.flush(&one).unwrap();
    let ranges = [(0, 8), (100, 2)].map(|(slba, nlb)| {
        let mut range = DsmRange::default();
        range.slba.set(slba);
        range.nlb.set(nlb);
        range
    });
    // Without the attribute, the ranges are only hints.
    for attributes in [Command::DSM_DEALLOCATE, 0] {
        let mut command = Command::new(nvm::DATASET_MANAGEMENT, 1);
        command.cdw10 = 1.into();
        command.cdw11 = attributes.into();
        queue.execute(command, Data::Out(ranges.as_bytes().into())).unwrap().success().unwrap();
    }
    // Blocks 0 to 3, to block 64.
    let (mut copy, mut source) = (Command::new(nvm::COPY, 1), [0; 32]);
    copy.cdw10 = 64.into();
    source[16] = 3;
    queue.execute(copy, Data::Out(source[..].into())).unwrap().success().unwrap();

    let all = server.call("bdev_get_iostat", json!({}));
    assert_members(&all, "tick_rate ticks bdevs");
    let (used, idle) = (&all["bdevs"][0], &all["bdevs"][1]);
    for (verb, done, commands, bytes) in [
        ("read", "read", 3, 1536),
        ("write", "written", 2, 8192),
        ("unmap", "unmapped", 1, 5120),
        ("copy", "copied", 1, 2048),
    ] {
        let (ops, done) = (format!("num_{verb}_ops"), format!("bytes_{done}"));
        assert_eq!([&used[&ops], &used[&done], &idle[&ops]], [commands, bytes, 0], "{verb}");
        let ticks = ["min_", "max_", ""].map(|of| &used[format!("{of}{verb}_latency_ticks")]);
        assert!(ticks.map(|ticks| ticks.as_u64().unwrap()).is_sorted(), "{used}");
    }
    for chosen in [json!({ "name": idle["name"] }), json!({ "names": [idle["name"]] })] {
        assert_eq!(server.call("bdev_get_iostat", chosen)["bdevs"], json!([idle]));
    }
}

#[test]
fn stats_count_the_queues_that_are_connected() {
    let folder = Folder::new();
    let server = serve_file(&folder, &toml(&["null:1M"]));
    let visit = || {
        let mut controller = server.connect();
        let queues = [8, 8].map(|depth| controller.io_queue(depth).unwrap());
        (controller, queues)
    };
    let _gone = visit();
    for allow in [false, true] {
        server
            .call("nvmf_subsystem_allow_any_host", json!({ "nqn": NQN, "allow_any_host": allow }));
    }
    let (controller, [mut queue, _other]) = visit();
    let namespace = controller.namespace(1).unwrap();
    (0..5).for_each(|_| queue.read(&namespace, 0, &mut [0; 512]).unwrap());

    let stats = server.call("nvmf_get_stats", json!({}));
    assert_members(&stats, "tick_rate poll_groups");
    let groups = stats["poll_groups"].as_array().unwrap();
    let counts = "current_admin_qpairs current_io_qpairs \
                  current_unassociated_qpairs pending_bdev_io \
                  admin_qpairs io_qpairs completed_nvme_io";
    assert_members(&groups[0], &format!("name transports {counts}"));
    let total = |name| groups.iter().map(|group| group[name].as_u64().unwrap()).sum();
    assert_eq!(counts.split(' ').map(total).collect::<Vec<u64>>(), [1, 2, 0, 0, 2, 4, 5]);
    assert_eq!(groups[0]["transports"], json!([{ "trtype": "TCP" }]));

    let listed = &server.call("nvmf_subsystem_get_controllers", json!({ "nqn": NQN }))[0];
    assert_eq!([&listed["cntlid"], &listed["num_io_qpairs"]], [controller.id(), 2]);
    let queues = server.call("nvmf_subsystem_get_qpairs", json!({ "nqn": NQN }));
    assert_eq!([0, 1, 2].map(|at| &queues[at]["qid"]), [0, 1, 2]);
    let port = addresses(&server, NQN)[0].socket.port().to_string();
    assert_eq!(queues[1]["listen_address"]["trsvcid"], port);
}

#[test]
fn transports_are_listed_as_hosts_find_them() {
    let folder = Folder::new();
    let server = serve_file(&folder, &toml(&[]));
    let tcp = &server.call("nvmf_get_transports", json!({ "trtype": "tcp" }))[0];
    assert_members(
        tcp,
        "trtype max_queue_depth max_io_qpairs_per_ctrlr in_capsule_data_size max_io_size \
         max_aq_depth iobuf_small_cache_size iobuf_large_cache_size dif_insert_or_strip zcopy \
         c2h_success sock_priority abort_timeout_sec ack_timeout data_wr_pool_size \
         disable_command_passthru kas min_kato",
    );
    let mut controller = server.connect();
    assert_eq!(tcp["max_queue_depth"], controller.max_depth() + 1);
    assert_eq!(tcp["max_io_qpairs_per_ctrlr"], controller.max_io_queues().unwrap());
    assert_eq!(tcp["in_capsule_data_size"], controller.in_capsule_bytes());
    assert_eq!(tcp["max_io_size"], controller.max_transfer_bytes());
}
