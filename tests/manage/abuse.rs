//! Faults and crowds. These are the short forms; tests/abuse runs the long ones.

mod crowds;
mod kills;
mod storage;

use std::ffi::OsString;
use std::{env, fs};

use longbus_testing::eventually;

use crate::Server;

/// The optimised server that the long forms are to run against, if they are wanted.
pub fn long_form() -> Option<OsString> {
    env::var_os("LONGBUS_LONG")
}

fn scaled<T>(short: T, long: T) -> T {
    if long_form().is_some() { long } else { short }
}

impl Server<'_> {
    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap()
    }

    fn resident_bytes(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let after = status.split_once("VmRSS:").unwrap().1;
        after.split_whitespace().next().unwrap().parse::<usize>().unwrap() << 10
    }

    fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id())).unwrap().count()
    }
}
