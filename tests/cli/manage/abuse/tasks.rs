//! A server that has more files than it may have threads.

use std::fs;
use std::process::Command;

use longbus_host::Data;
use longbus_host::wire::opcode::nvm;
use rustix::process::Signal;

use crate::harness::{Folder, LONGBUS, Server};
use crate::manage::hosts::resize;
use crate::manage::toml;

const FILES: u32 = 400;
/// The limit counts all of a user's tasks, and root has none. No account has this number.
const USER: &str = "61234";

#[test]
#[ignore = "needs root"]
fn each_of_many_files_takes_a_flushed_write_under_a_limit_on_tasks() {
    // The lower one leaves only a few beside the server's own threads.
    for tasks in [512, 16] {
        let folder = Folder::new();
        let images = Vec::from_iter((1..=FILES).map(|nsid| format!("{nsid}.img")));
        images.iter().for_each(|image| resize(&folder.join(image), 1 << 20));
        let file = toml(&Vec::from_iter(images.iter().map(String::as_str)));
        fs::write(folder.join("file"), file.replace(".img\"\n", ".img\"\ndirect = false\n"))
            .unwrap();
        let mut limited = Command::new("prlimit");
        limited.args([&format!("--nproc={tasks}"), "setpriv", "--reuid", USER]);
        limited.args(["--inh-caps=+dac_override", "--ambient-caps=+dac_override", LONGBUS]);
        let line = "--config file --state-dir state --json";
        let mut server = Server::spawn_with(limited, &folder, line).ready();

        let mut controller = server.connect();
        let mut queue = controller.io_queue(127).unwrap();
        let disks = Vec::from_iter((1..=FILES).map(|nsid| controller.namespace(nsid).unwrap()));
        for batch in disks.chunks(100) {
            for opcode in [nvm::WRITE, nvm::FLUSH] {
                for disk in batch {
                    let mut command = disk.command(nvm::WRITE, 0, 512).unwrap();
                    command.opcode = opcode;
                    let data = match opcode {
                        nvm::WRITE => Data::Out(vec![7; 512]),
                        _ => Data::None,
                    };
                    queue.submit(command, data, 0).unwrap();
                }
                for _ in batch {
                    queue.wait().unwrap().unwrap().success().unwrap();
                }
            }
        }
        server.signal(Signal::TERM);
        assert!(server.exit().success() && !server.log().contains("ERROR"));
        for image in images {
            assert_eq!(fs::read(folder.join(image)).unwrap()[..512], [7; 512]);
        }
    }
}
