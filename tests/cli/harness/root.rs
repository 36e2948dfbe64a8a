//! Mounts, loop devices and the like, for the tests that run as root.

use std::path::{Path, PathBuf};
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

/// An ext4 file system of its own, mounted on a new folder until this is dropped.
pub struct Volume {
    folder: PathBuf,
    name: &'static str,
}

impl Volume {
    pub fn new(folder: &Path, name: &'static str) -> Self {
        Self::of_size(folder, name, "32M")
    }

    pub fn of_size(folder: &Path, name: &'static str, size: &str) -> Self {
        system(folder, &format!("mkfs.ext4 -q {name}.ext4 {size}"));
        system(folder, &format!("mkdir {name}"));
        let volume = Self { folder: folder.to_owned(), name };
        volume.mount();
        volume
    }

    /// Its journal is written only when somebody asks.
    fn mount(&self) {
        system(&self.folder, &format!("mount -o loop,commit=600 {0}.ext4 {0}", self.name));
    }

    /// Every change to it waits until what this returns is dropped.
    pub fn freeze(&self) -> Frozen<'_> {
        self.run("fsfreeze --freeze");
        Frozen(self)
    }

    /// Stops it dead, with neither its journal nor its cache written.
    pub fn cut_power(&self) {
        self.run("xfs_io -x -c shutdown");
    }

    /// Nothing may have it open.
    pub fn mount_again(&self) {
        self.run("umount");
        self.mount();
    }

    fn run(&self, command: &str) {
        system(&self.folder, &format!("{command} {}", self.name));
    }
}

impl Drop for Volume {
    fn drop(&mut self) {
        self.run("umount --lazy");
    }
}

pub struct Frozen<'a>(&'a Volume);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        self.0.run("fsfreeze --unfreeze");
    }
}
