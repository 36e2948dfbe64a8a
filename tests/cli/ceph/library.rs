//! The backend as a program that embeds it can call it.

use std::sync::Arc;

use longbus_block::{Backend, Error, Io, Op, OpKind, Submitted};
use longbus_memory::{Buffer, Buffers};
use longbus_rbd::{Options, RbdDisk};
use longbus_reactor::Reactor;

use crate::ceph::rig::{Image, cluster_file};

#[test]
#[ignore = "needs a cluster"]
fn an_operation_that_does_not_fit_its_buffers_never_reaches_librbd() {
    let image = Image::new("misused");
    let mut options = Options::default();
    options.ceph.insert("conf".into(), cluster_file("ceph.conf").display().to_string());
    let disk = Arc::new(RbdDisk::open(&"rbd/misused".parse().unwrap(), &options).unwrap());
    let reactor = Reactor::new().unwrap();
    let mut io = Io::new(reactor.waker().clone());
    let mut channel = disk.open(&mut io).unwrap();
    for (kind, offset, len, data_len) in [
        (OpKind::Read, 0, 4096, 512),
        (OpKind::Read, 0, 0, 0),
        (OpKind::Write, 0, 512, 4096),
        (OpKind::Write, 0, 4096, 0),
        (OpKind::Write, u64::MAX - 511, 4096, 4096),
        (OpKind::WriteZeroes, 512, u64::MAX, 0),
        (OpKind::CompareAndWrite, 0, 256, 512),
        (OpKind::CompareAndWrite, 0, 512, 512),
        (OpKind::CompareAndWrite, 0, (1 << 63) + 512, 1024),
    ] {
        let mut data = Buffers::new();
        data.push(Buffer::new(4096).unwrap(), data_len);
        data.slices_mut(0..data_len).for_each(|piece| piece.fill(1));
        let submitted = channel.submit(&mut io, Op::new(0, kind, offset, len, data));
        let Submitted::Done(done) = submitted else { panic!("{kind:?} of {len} bytes was taken") };
        assert_eq!(done.result, Err(Error::Os(rustix::io::Errno::INVAL.raw_os_error())));
    }
    assert!(image.contents().iter().all(|&byte| byte == 0));
}
