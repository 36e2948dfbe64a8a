//! An operation on its way through Ceph. Its steps after the first start on Ceph's threads.

use std::ffi::{CString, c_int};
use std::sync::Arc;
use std::{io, ptr};

use libc::iovec;
use longbus_block::{Completer, Error, Op, OpKind};

use crate::client::Change;
use crate::ffi::{self, Arg, Handle};
use crate::gate::Pass;
use crate::session::Session;

/// All that librbd 16.2 can compare and write.
pub const SECTOR_BYTES: usize = 512;
/// How many objects are zeroed at once.
const OBJECTS_PER_STEP: u64 = 64;
/// How often a longer compare-and-write finds its object deallocated before it gives up.
const MOST_ATTEMPTS: u8 = 16;

/// The most data in one operation. Ceph counts a buffer's bytes in 32 bits, and a read's in 31.
const MOST_DATA_BYTES: u64 = 1 << 30;

/// Whether an operation has just the bytes that Ceph will be told of, and a range that it can add up.
pub fn is_well_formed(op: &Op) -> bool {
    let len = op.len_bytes;
    let has = |bytes| {
        let pieces = op.data.slices(0..op.data.len()).map(|piece| piece.len() as u64);
        (1..=MOST_DATA_BYTES).contains(&bytes) && pieces.sum::<u64>() == bytes
    };
    let end = op.offset_bytes.checked_add(len);
    end.is_some_and(|end| i64::try_from(end).is_ok())
        && match op.kind {
            OpKind::Read | OpKind::Write => has(len),
            OpKind::CompareAndWrite => len >= SECTOR_BYTES as u64 && has(2 * len),
            _ => true,
        }
}

pub struct Request {
    op: Op,
    session: Arc<Session>,
    pass: Pass,
    completer: Completer,
    /// The pieces of `op.data`. librbd reads this list until it completes.
    pieces: Vec<iovec>,
    /// Of a zeroing: how much its steps so far cover.
    begun_bytes: u64,
    /// Of a compare-and-write: the expected bytes and then the new, and what Ceph says of them.
    pair: Vec<u8>,
    attempts: u8,
    mismatch_at: u64,
    comparison: c_int,
}

impl Request {
    /// The operation [is well formed](is_well_formed).
    pub fn start(mut op: Op, session: Arc<Session>, pass: Pass, completer: Completer) {
        let len = op.data.len();
        let mut pieces = Vec::new();
        let mut pair = Vec::new();
        match op.kind {
            OpKind::CompareAndWrite => op.data.slices(0..len).for_each(|piece| pair.extend(piece)),
            _ => {
                pieces.extend(op.data.slices_mut(0..len).map(|piece| iovec {
                    iov_base: piece.as_mut_ptr().cast(),
                    iov_len: piece.len(),
                }))
            }
        }
        assert!(op.kind != OpKind::CompareAndWrite || pair.len() >= 2 * SECTOR_BYTES);
        Box::new(Self {
            op,
            session,
            pass,
            completer,
            pieces,
            begun_bytes: 0,
            pair,
            attempts: 0,
            mismatch_at: 0,
            comparison: 0,
        })
        .send_to_image();
    }

    fn send_to_image(mut self: Box<Self>) {
        // The request may be over, and have let go of the session, before the call returns.
        let session = self.session.clone();
        let api = session.image.api;
        let image = session.image.handle;
        let kind = self.op.kind;
        let offset = self.op.offset_bytes + self.begun_bytes;
        let pieces = self.pieces.as_ptr();
        let count = self.pieces.len().try_into().unwrap_or(0);
        let step = (self.op.len_bytes - self.begun_bytes)
            .min(OBJECTS_PER_STEP * session.image.layout.object_bytes);
        let (expected, new) = self.pair.split_at(self.pair.len() / 2);
        // A longer pair first rewrites its first sector as it is: see `send_to_object`.
        let new = if new.len() > SECTOR_BYTES { expected } else { new }.as_ptr();
        let expected = expected.as_ptr();
        if matches!(kind, OpKind::WriteZeroes | OpKind::Deallocate) {
            self.begun_bytes += step;
        }
        let step = step.try_into().unwrap_or(usize::MAX);
        let this = Box::into_raw(self);
        let mut done = Handle::NONE;
        // SAFETY: the request, with its buffers and lists, stays put until `image_answered` takes it
        // back. librbd calls that exactly once: it reports even bad arguments so, and these calls
        // return no error. A pair has at least a sector in each half.
        unsafe {
            (api.rbd_aio_create_completion)(this.cast(), image_answered, &mut done);
            match kind {
                OpKind::Read => _ = (api.rbd_aio_readv)(image, pieces, count, offset, done),
                OpKind::Write => _ = (api.rbd_aio_writev)(image, pieces, count, offset, done),
                // This is a discard that does not skip the parts of objects.
                OpKind::Deallocate => {
                    _ = (api.rbd_aio_write_zeroes)(image, offset, step, done, 0, 0)
                }
                OpKind::WriteZeroes => {
                    _ = (api.rbd_aio_write_zeroes)(image, offset, step, done, ffi::KEEP_SPACE, 0)
                }
                OpKind::CompareAndWrite => {
                    let send = api.rbd_aio_compare_and_write;
                    let at = &raw mut (*this).mismatch_at;
                    send(image, offset, SECTOR_BYTES, expected, new, done, at, 0);
                }
                _ => _ = (api.rbd_aio_flush)(image, done),
            }
        }
    }

    /// Has the OSD compare and write more than a sector, as librbd would if it could.
    ///
    /// librbd has just written to this object. So it has copied it from a parent, cloned it for
    /// snapshots and marked it in the object map, and the object only has to be there still.
    fn send_to_object(self: Box<Self>) {
        let session = self.session.clone();
        let (name, offset) = session.image.layout.locate(self.op.offset_bytes);
        let api = session.image.api;
        let name = CString::new(name).unwrap_or_default();
        let change = Change::new(api);
        let len = self.pair.len() / 2;
        let expected = self.pair.as_ptr();
        let op = change.handle;
        let this = Box::into_raw(self);
        let mut done = Handle::NONE;
        // SAFETY: the pair has two halves of that length, which are copied. The request stays put
        // until it is taken back: by `object_answered`, or here if Ceph has not accepted it.
        unsafe {
            (api.rados_write_op_assert_exists)(op);
            (api.rados_write_op_cmpext)(op, expected, len, offset, &raw mut (*this).comparison);
            (api.rados_write_op_write)(op, expected.add(len), len, offset);
            (api.rados_aio_create_completion2)(this.cast(), object_answered, &mut done);
            let send = api.rados_aio_write_op_operate;
            let pool = session.data.handle;
            if let error @ ..0 = send(op, pool, done, name.as_ptr(), ptr::null_mut(), 0) {
                (api.rados_aio_release)(done);
                Box::from_raw(this).fail(-error);
            }
        }
    }

    fn after_image(self: Box<Self>, result: isize) {
        let Ok(count) = u64::try_from(result) else {
            return self.fail((-result).try_into().unwrap_or(libc::EIO));
        };
        match self.op.kind {
            // librbd cuts a read short at the end of an image that has shrunk.
            OpKind::Read if count != self.op.len_bytes => self.fail(libc::EINVAL),
            OpKind::WriteZeroes | OpKind::Deallocate if self.begun_bytes < self.op.len_bytes => {
                self.send_to_image()
            }
            OpKind::CompareAndWrite if self.pair.len() > 2 * SECTOR_BYTES => self.send_to_object(),
            _ => self.end(Ok(())),
        }
    }

    fn after_object(mut self: Box<Self>, result: c_int) {
        self.attempts += 1;
        match result {
            0.. => self.end(Ok(())),
            ..=ffi::MISMATCH => self.end(Err(Error::Mismatch)),
            _ if result == -libc::ENOENT && self.attempts < MOST_ATTEMPTS => self.send_to_image(),
            _ => self.fail(-result),
        }
    }

    fn fail(self, errno: c_int) {
        self.session.gateway.note_failure(&self.session, &io::Error::from_raw_os_error(errno));
        let error = match errno {
            libc::EILSEQ if self.op.kind == OpKind::CompareAndWrite => Error::Mismatch,
            libc::ENOSPC | libc::EDQUOT => Error::NoSpace,
            libc::EROFS => Error::ReadOnly,
            ffi::BLOCKLISTED => Error::ShutOut,
            _ => Error::Os(errno),
        };
        self.end(Err(error));
    }

    fn end(self, result: Result<(), Error>) {
        self.session.gateway.finish(self.pass);
        self.completer.complete(self.op.complete(result));
    }
}

unsafe extern "C" fn image_answered(done: Handle, arg: Arg) {
    // SAFETY: `send_to_image` gave the request up for this one call.
    let request = unsafe { Box::<Request>::from_raw(arg.cast()) };
    let api = request.session.image.api;
    // SAFETY: the completion is complete, and ours until it is released.
    let result = unsafe { (api.rbd_aio_get_return_value)(done) };
    // SAFETY: this is its last use. librbd keeps it for the length of the callback.
    unsafe { (api.rbd_aio_release)(done) };
    request.after_image(result);
}

unsafe extern "C" fn object_answered(done: Handle, arg: Arg) {
    // SAFETY: `send_to_object` gave the request up for this one call.
    let request = unsafe { Box::<Request>::from_raw(arg.cast()) };
    let api = request.session.image.api;
    // SAFETY: the completion is complete, and ours until it is released.
    let result = unsafe { (api.rados_aio_get_return_value)(done) };
    // SAFETY: this is its last use. librados keeps it for the length of the callback.
    unsafe { (api.rados_aio_release)(done) };
    request.after_object(result);
}
