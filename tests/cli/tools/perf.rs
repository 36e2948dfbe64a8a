//! The effect of each of `perf`'s flags.

use std::collections::HashSet;
use std::process::Stdio;
use std::time::{Duration, Instant};

use longbus_wire::Command;
use longbus_wire::opcode::nvm;
use longbus_wire::tcp::kind;
use serde_json::Value;

use crate::tools::mock::{DISK_BYTES, Mock};
use crate::tools::{command, fails, json, longbus, text, url};

/// Runs briefly, unless `flags` starts with a time.
fn line(mock: &Mock, flags: &str) -> String {
    let time = if flags.starts_with("-t") { "" } else { "-t 0.3" };
    format!("perf {} {time} {flags}", url(mock))
}

/// The report, and the reads and writes that the target saw.
fn observe(flags: &str) -> (Value, Vec<Command>, Vec<Command>) {
    let mock = Mock::start(|_| {});
    let report = json(&line(&mock, flags));
    let state = mock.state();
    (report, state.io(nvm::READ), state.io(nvm::WRITE))
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn is_sequential(commands: &[Command]) -> bool {
    let next = |command: &Command| (command.slba() + 8) % (DISK_BYTES as u64 / 512);
    commands.is_sorted_by(|a, b| next(a) == b.slba())
}

#[test]
fn the_report_counts_what_the_target_did() {
    let (report, reads, writes) = observe("-q 4");
    let counted = number(&report["reads"]);
    assert!((counted..=counted + 4.0).contains(&(reads.len() as f64)) && writes.is_empty());
    assert!((number(&report["iops"]) - counted / 0.3).abs() < 1.0);
    assert!((number(&report["bytes_per_second"]) - counted * 4096.0 / 0.3).abs() < 2.0);
    let latencies =
        ["min", "p50", "p90", "p99", "p999", "max"].map(|p| number(&report["latency_us"][p]));
    assert!(latencies[0] > 0.0 && latencies.is_sorted());
}

#[test]
fn latency_is_the_targets_delay() {
    let mock = Mock::start(|target| {
        target.tamper = Box::new(|seen, pdu| {
            if seen.qid > 0 && pdu[0] == kind::CAPSULE_RESP {
                std::thread::sleep(Duration::from_millis(20));
            }
        });
    });
    let latency = &json(&line(&mock, "-t 0.5 -q 1"))["latency_us"];
    assert!(number(&latency["min"]) > 19_900.0 && number(&latency["max"]) < 501_000.0, "{latency}");
}

#[test]
fn nothing_is_written_without_permission() {
    let mock = Mock::start(|_| {});
    for flags in ["-w randwrite", "-w write", "-w randrw", "-w rw", "--fill", "--fill --verify"] {
        fails(&line(&mock, flags), "add --allow-writes");
    }
    assert!(mock.state().requests.is_empty());
}

#[test]
fn each_workload_has_its_mix_and_order() {
    let cases = [
        ("randread", 1.0, false),
        ("read", 1.0, true),
        ("randwrite", 0.0, false),
        ("write", 0.0, true),
        ("randrw", 0.7, false),
        ("rw -M 20", 0.2, true),
    ];
    for (workload, read_share, sequential) in cases {
        let mock = Mock::start(|_| {});
        let report = json(&line(&mock, &format!("-w {workload} --allow-writes --seed 1 -q 127")));
        let state = mock.state();
        let blocks = state.seen.iter().filter(|s| s.qid > 0 && s.command.opcode != nvm::FLUSH);
        let blocks: Vec<_> = blocks.map(|seen| seen.command).collect();
        let share = state.io(nvm::READ).len() as f64 / blocks.len() as f64;
        assert!((share - read_share).abs() < 0.12, "{workload}: {share}");
        assert_eq!(is_sequential(&blocks), sequential, "{workload}");
        assert_eq!(report["writes"] != 0, read_share < 1.0);
        assert_eq!(state.io(nvm::FLUSH).len(), usize::from(read_share < 1.0));
    }
}

#[test]
fn a_flush_can_follow_each_write() {
    let mock = Mock::start(|_| {});
    fails(&line(&mock, "--flush"), "--flush needs a workload that writes");
    let report = json(&line(&mock, "-w randwrite --flush -q 1 --allow-writes"));
    let state = mock.state();
    let on_io_queue = state.seen.iter().filter(|seen| seen.qid > 0);
    let opcodes: Vec<_> = on_io_queue.map(|seen| seen.command.opcode).collect();
    let (pairs, last) = opcodes.as_chunks();
    assert!(pairs.iter().all(|pair| *pair == [nvm::WRITE, nvm::FLUSH]) && last == [nvm::FLUSH]);
    let counted = number(&report["writes"]);
    assert!(counted > 0.0 && (counted..=counted + 1.0).contains(&(pairs.len() as f64)));
}

#[test]
fn size_span_and_namespace_decide_the_commands() {
    let mock = Mock::start(|target| target.namespace_ids = vec![3, 5]);
    assert_eq!(json(&line(&mock, ""))["namespace"], 3);
    mock.state().seen.clear();
    json(&line(&mock, "-b 16k --span 64k -n 5 -q 127"));
    let shape = |read: &Command| (read.nsid.get(), read.slba(), read.block_count());
    let shapes: HashSet<_> = mock.state().io(nvm::READ).iter().map(shape).collect();
    assert_eq!(shapes, [0, 32, 64, 96].map(|first| (5, first, 32)).into());
}

#[test]
fn an_io_above_the_targets_limit_is_split_but_counted_once() {
    let (report, _, writes) = observe("-t 0.5 -w write -b 300k -q 1 --allow-writes");
    let shapes = writes[..4].iter().map(|write| (write.slba(), write.block_count()));
    assert!(shapes.eq([(0, 256), (256, 256), (512, 88), (600, 256)]));
    assert_eq!(report["writes"], writes.len() / 3 - 1);
}

#[test]
fn depth_and_connections_are_kept_within_the_targets_limits() {
    let mock = Mock::start(|target| (target.io_queues, target.mqes) = (2, 6));
    assert_eq!(json(&line(&mock, "-q 100"))["depth"], 6);
    mock.state().seen.clear();
    mock.state().connects.clear();
    json(&line(&mock, "-q 5 -c 3"));
    let state = mock.state();
    assert!(state.connects.iter().map(|(connect, _)| connect.qid.get()).eq([0, 1, 2, 0, 1]));
    let reads = state.seen.iter().filter(|seen| seen.qid > 0);
    assert_eq!(reads.map(|s| (s.qid, s.command.cid)).collect::<HashSet<_>>().len(), 2 * 5);
}

#[test]
fn threads_divide_the_span() {
    let mock = Mock::start(|_| {});
    json(&line(&mock, "-j 2 -c 2"));
    let state = mock.state();
    let reads = state.seen.iter().filter(|seen| seen.qid > 0);
    let halves: HashSet<_> = reads.map(|seen| (seen.qid, seen.command.slba() / 4096)).collect();
    assert_eq!(halves, [(1, 0), (2, 1)].into());
}

#[test]
fn the_seed_decides_the_offsets() {
    let [a, b, c] = [1, 1, 2].map(|seed| {
        let (_, reads, _) = observe(&format!("--seed {seed}"));
        reads[..32].iter().map(Command::slba).collect::<Vec<_>>()
    });
    assert!(a == b && a != c);
}

#[test]
fn the_rate_is_a_cap_over_all_threads_and_warm_up_is_not_counted() {
    for flags in ["", "--spin", "-c 3 -j 2"] {
        let (report, reads, _) = observe(&format!("-t 0.5 -W 0.5 --rate 100 {flags}"));
        assert!((50..=102).contains(&reads.len()), "{flags}: {}", reads.len());
        assert!(number(&report["reads"]) < reads.len() as f64 - 10.0, "{flags}: {report}");
    }
}

#[test]
fn only_a_spinning_generator_stays_awake_while_the_target_is_silent() {
    for (flags, spins) in [("--spin", true), ("--spin -c 2", true), ("", false)] {
        let mock = Mock::start(|target| {
            target.tamper = Box::new(|seen, pdu| {
                pdu.retain(|_| seen.qid == 0 || seen.command.opcode != nvm::READ)
            });
        });
        let mut child = command(&line(&mock, flags)).stderr(Stdio::null()).spawn().unwrap();
        let started = Instant::now();
        while mock.state().io(nvm::READ).is_empty() && started.elapsed() < Duration::from_secs(20) {
            std::thread::sleep(Duration::from_millis(1));
        }
        // A thread that could run counts as running, however busy the machine is.
        let running = (0..20).filter(|_| {
            std::thread::sleep(Duration::from_millis(10));
            let mut threads = std::fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
            threads.any(|thread| {
                std::fs::read_to_string(thread.unwrap().path().join("stat"))
                    .unwrap()
                    .contains(") R ")
            })
        });
        let running = running.count();
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(running == 20, spins, "{flags}");
    }
}

#[test]
fn progress_goes_to_standard_error_for_as_long_as_asked() {
    let (mock, started) = (Mock::start(|_| {}), Instant::now());
    let output = longbus(&line(&mock, "-t 1.6s --rate 100"));
    assert!(started.elapsed() >= Duration::from_millis(1600));
    assert!(String::from_utf8(output.stderr).unwrap().contains(" IOPS, "));
    assert!(String::from_utf8(output.stdout).unwrap().starts_with("Target "));
}

#[test]
fn a_fill_can_be_verified_by_a_later_run_with_any_size() {
    let mock = Mock::start(|_| {});
    text(&line(&mock, "--fill --seed 7 -c 3 -j 3 --allow-writes"));
    let check = "-t 0.5 -w read -b 1M -q 4 --verify";
    assert!(number(&json(&line(&mock, &format!("{check} --seed 7")))["verified_bytes"]) >= 4e6);
    fails(&line(&mock, &format!("{check} --seed 8")), "verification failed");
    mock.state().disk[DISK_BYTES - 1] ^= 1;
    fails(&line(&mock, &format!("{check} --seed 7")), "wrong data in block 8191");
}

#[test]
fn verification_passes_a_sound_disk_and_finds_lost_writes() {
    for flags in ["-w randrw --span 160k", "-w randwrite -b 192k -q 4 -c 2 -j 2", "-w rw --fill"] {
        let flags = format!("{flags} --verify --allow-writes");
        assert!(number(&json(&line(&Mock::start(|_| {}), &flags))["verified_bytes"]) > 0.0);
        fails(
            &line(&Mock::start(|target| target.drop_writes = true), &flags),
            "verification failed",
        );
    }
    // The disk already holds this seed's fill, so only a lost overwrite can show.
    let mock = Mock::start(|_| {});
    text(&line(&mock, "--fill --seed 7 --allow-writes"));
    mock.state().drop_writes = true;
    fails(&line(&mock, "-w write --fill --verify --seed 7 --allow-writes"), "verification failed");
}

#[test]
fn a_failing_or_silent_target_ends_the_run() {
    let shrunk = Mock::start(|target| target.disk.truncate(4096));
    fails(&line(&shrunk, "-t 60 -w read"), "reading block 8 failed: LBA out of range");
    let silent = Mock::start(|target| {
        target.tamper =
            Box::new(|seen, pdu| pdu.retain(|_| seen.qid != 2 || seen.command.opcode != nvm::READ));
    });
    fails(&line(&silent, "-t 60 -c 2 -j 2 --rate 100 --timeout 1"), "did not answer within 1s");
}

#[test]
fn impossible_runs_are_refused_with_a_remedy() {
    let mock = Mock::start(|target| target.namespace.nsattr = 1);
    for (flags, expected) in [
        ("-b 1000", "multiple of the namespace's 512-byte blocks"),
        ("-b 0", "multiple of"),
        ("-b 8M", "lower --block-size"),
        ("--span 5M", "more than the namespace's 4 MiB"),
        ("-n 2", "cannot use namespace 2"),
        ("-M 50", "needs a mixed workload"),
        ("-j 2", "raise --connections"),
        ("--verify", "nothing to verify"),
        ("--verify --seed 1 -b 1M", "lower --depth"),
        ("--fill --allow-writes", "read-only"),
    ] {
        fails(&line(&mock, flags), expected);
    }
    for flags in ["-t 0", "-t nan", "-t 1e99", "-q 0", "-c 0", "--rate 0", "-b 4x", "-w rw -M 101"]
    {
        assert_eq!(longbus(&line(&mock, flags)).status.code(), Some(2), "{flags}");
    }
    assert!(mock.state().seen.iter().all(|seen| seen.qid == 0));
}

#[test]
fn without_an_address_it_measures_its_own_target() {
    let report = json("perf -t 0.5 -w randrw --span 8M -c 2 -H -D --verify");
    assert!(report["target"].as_str().unwrap().starts_with("tcp://127.0.0.1:"));
    assert!(number(&report["iops"]) > 0.0 && number(&report["verified_bytes"]) > 0.0, "{report}");
}

#[test]
fn a_target_that_states_no_limit_gets_commands_of_a_megabyte() {
    let mock = Mock::start(|target| target.identity.mdts = 0);
    json(&line(&mock, "-b 4M -q 1"));
    assert_eq!(mock.state().io(nvm::READ)[0].block_count(), 2048);
}
