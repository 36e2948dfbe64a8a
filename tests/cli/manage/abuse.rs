//! Faults and crowds. These are the short forms; tests/long/abuse runs the long ones.

mod crowds;
mod kills;
mod pools;
mod power;
mod storage;
mod tasks;

use std::fs;

use longbus_testing::eventually;

use crate::harness::{Server, long_form};

fn scaled<T>(short: T, long: T) -> T {
    if long_form().is_some() { long } else { short }
}

impl Server {
    fn resident_bytes(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let after = status.split_once("VmRSS:").unwrap().1;
        after.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    }

    fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }
}
