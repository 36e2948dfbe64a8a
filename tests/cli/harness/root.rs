//! Mounts, loop devices and the like, for the tests that run as root.

use std::path::Path;
use std::process::Command;

/// Runs one of the system's programs, which must succeed, and returns its output.
pub fn system(folder: &Path, line: &str) -> String {
    let (program, args) = line.split_once(' ').unwrap();
    let output = Command::new(program).args(args.split(' ')).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

/// Runs such a program in a folder when dropped.
pub struct Undo<'a>(pub &'a Path, pub &'a str);

impl Drop for Undo<'_> {
    fn drop(&mut self) {
        system(self.0, self.1);
    }
}
