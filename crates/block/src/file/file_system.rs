//! What can be relied on in each kind of file system.

use std::fs::File;

const BCACHEFS: u32 = 0xca45_1a4e;
const BTRFS: u32 = 0x9123_683e;
const CEPH: u32 = 0x00c3_6400;
const CIFS: u32 = 0xff53_4d42;
const EROFS: u32 = 0xe0f5_e1e2;
const EXFAT: u32 = 0x2011_bab0;
const EXT4: u32 = 0xef53;
const F2FS: u32 = 0xf2f5_2010;
const FAT: u32 = 0x4d44;
const GFS2: u32 = 0x0116_1970;
const NFS: u32 = 0x6969;
const OCFS2: u32 = 0x7461_636f;
const RAMFS: u32 = 0x8584_58f6;
const SMB2: u32 = 0xfe53_4d42;
const SQUASHFS: u32 = 0x7371_7368;
const TMPFS: u32 = 0x0102_1994;
const XFS: u32 = 0x5846_5342;
const ZFS: u32 = 0x2fc1_2fc1;

/// The type that `statfs` gives.
#[derive(Clone, Copy)]
pub(super) struct FileSystem(u32);

impl FileSystem {
    pub(super) fn of(file: &File) -> Self {
        let kind = rustix::fs::fstatfs(file).ok().and_then(|it| u32::try_from(it.f_type).ok());
        Self(kind.unwrap_or(0))
    }

    pub(super) fn is_in_memory(self) -> bool {
        matches!(self.0, TMPFS | RAMFS)
    }

    /// Whether it may ask another machine even when told not to wait, as for a file's size.
    pub(super) fn is_remote(self) -> bool {
        matches!(self.0, CEPH | CIFS | GFS2 | NFS | OCFS2 | SMB2)
    }

    /// Others may too, but only trying tells, and that changes the file's time.
    pub(super) fn punches_holes(self) -> bool {
        matches!(self.0, BCACHEFS | BTRFS | CEPH | EXT4 | F2FS | GFS2 | OCFS2 | TMPFS | XFS | ZFS)
    }

    /// Whether a file has one inode number for life. FAT, FUSE and overlays may make them up.
    pub(super) fn keeps_inode_numbers(self) -> bool {
        self.punches_holes() || matches!(self.0, EROFS | NFS | RAMFS | SQUASHFS)
    }

    /// Whether its times move with the time zone.
    pub(super) fn keeps_local_time(self) -> bool {
        matches!(self.0, EXFAT | FAT)
    }
}
