//! The functions of librados and librbd that are used, as Ceph 16.2 declares them.

use std::ffi::{CString, c_char, c_int, c_void};
use std::io;
use std::ptr;
use std::sync::OnceLock;

use libc::{iovec, timespec};
use libloading::Library;

/// What Ceph's calls fail with once their client is on the blocklist.
pub const BLOCKLISTED: c_int = libc::ESHUTDOWN;
/// A comparison in RADOS fails with this or less.
pub const MISMATCH: c_int = -4095;
pub const CREATE_EXCLUSIVE: c_int = 1;
pub const XATTR_EQUALS: u8 = 1;
pub const KEEP_SPACE: c_int = 1;
pub const FEATURE_EXCLUSIVE_LOCK: u64 = 1 << 2;
pub const FEATURE_JOURNALING: u64 = 1 << 6;
pub const FEATURE_MIGRATING: u64 = 1 << 9;

/// One of Ceph's opaque objects.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Handle(*mut c_void);

// SAFETY: Ceph's objects lock for themselves, and none is tied to a thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    pub const NONE: Self = Self(ptr::null_mut());
}

#[repr(C)]
pub struct Ack {
    pub client: u64,
    cookie: u64,
    pub payload: *const u8,
    pub payload_len: u64,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Setting {
    pub name: *const c_char,
    pub value: *const c_char,
    pub source: c_int,
}

/// `rbd_image_spec_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ImageSpec {
    pub id: Text,
    pub name: Text,
}

/// `rbd_linked_image_spec_t`.
#[repr(C)]
pub struct LinkedImage {
    pub pool_id: i64,
    pool_name: Text,
    namespace: Text,
    pub image_id: Text,
    image_name: Text,
    in_trash: bool,
}

/// `rbd_snap_spec_t`.
#[repr(C)]
pub struct SnapshotSpec {
    pub id: u64,
    namespace_type: c_int,
    name: Text,
}

/// `rbd_snap_info_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct SnapshotInfo {
    pub id: u64,
    pub size_bytes: u64,
    pub name: Text,
}

/// `rbd_image_watcher_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Watcher {
    pub address: Text,
    pub client: u64,
    pub cookie: u64,
}

type Text = *const c_char;
type Bytes = *const u8;
pub type Arg = *mut c_void;
pub type Completed = unsafe extern "C" fn(Handle, Arg);
type Notified = unsafe extern "C" fn(Arg, u64, u64, u64, Bytes, usize);
type Differs = unsafe extern "C" fn(u64, usize, c_int, Arg) -> c_int;
type WatchFailed = unsafe extern "C" fn(Arg, u64, c_int);

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            /// librbd brings librados along, so one handle finds the symbols of both.
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers need nothing of us, and it is never unloaded.
                let library = std::mem::ManuallyDrop::new(unsafe { Library::new("librbd.so.1") }?);
                Ok(Self {
                    // SAFETY: each type is that of the function in Ceph's headers.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)*
                })
            }
        }
    };
}

functions! {
    fn rados_create(*mut Handle, Text) -> c_int;
    fn rados_conf_read_file(Handle, Text) -> c_int;
    fn rados_conf_parse_env(Handle, Text) -> c_int;
    fn rados_conf_set(Handle, Text, Text) -> c_int;
    fn rados_connect(Handle) -> c_int;
    fn rados_shutdown(Handle);
    fn rados_cluster_fsid(Handle, *mut u8, usize) -> c_int;
    fn rados_get_instance_id(Handle) -> u64;
    fn rados_getaddrs(Handle, *mut *mut c_char) -> c_int;
    fn rados_blocklist_add(Handle, Text, u32) -> c_int;
    fn rados_wait_for_latest_osdmap(Handle) -> c_int;
    fn rados_pool_lookup(Handle, Text) -> i64;
    fn rados_ioctx_create2(Handle, i64, *mut Handle) -> c_int;
    fn rados_ioctx_set_namespace(Handle, Text);
    fn rados_ioctx_destroy(Handle);
    fn rados_set_pool_full_try(Handle);
    fn rados_read(Handle, Text, *mut u8, usize, u64) -> c_int;
    fn rados_getxattr(Handle, Text, Text, *mut u8, usize) -> c_int;
    fn rados_create_write_op() -> Handle;
    fn rados_release_write_op(Handle);
    fn rados_write_op_create(Handle, c_int, Text);
    fn rados_write_op_assert_exists(Handle);
    fn rados_write_op_cmpxattr(Handle, Text, u8, Bytes, usize);
    fn rados_write_op_setxattr(Handle, Text, Bytes, usize);
    fn rados_write_op_cmpext(Handle, Bytes, usize, u64, *mut c_int);
    fn rados_write_op_write(Handle, Bytes, usize, u64);
    fn rados_write_op_write_full(Handle, Bytes, usize);
    fn rados_write_op_operate(Handle, Handle, Text, Arg, c_int) -> c_int;
    fn rados_aio_write_op_operate(Handle, Handle, Handle, Text, Arg, c_int) -> c_int;
    fn rados_aio_create_completion2(Arg, Completed, *mut Handle) -> c_int;
    fn rados_aio_get_return_value(Handle) -> c_int;
    fn rados_aio_release(Handle);
    fn rados_watch2(Handle, Text, *mut u64, Notified, WatchFailed, Arg) -> c_int;
    fn rados_unwatch2(Handle, u64) -> c_int;
    fn rados_watch_flush(Handle) -> c_int;
    fn rados_notify2(Handle, Text, Bytes, c_int, u64, *mut Arg, *mut usize) -> c_int;
    fn rados_notify_ack(Handle, Text, u64, u64, Bytes, c_int) -> c_int;
    fn rados_decode_notify_response(
        Arg, usize, *mut *mut Ack, *mut usize, *mut Arg, *mut usize,
    ) -> c_int;
    fn rados_free_notify_response(*mut Ack, usize, Arg);
    fn rados_buffer_free(Arg);
    fn rados_remove(Handle, Text) -> c_int;
    fn rados_mon_command(
        Handle, *const Text, usize, Bytes, usize, *mut Arg, *mut usize, *mut Arg, *mut usize,
    ) -> c_int;

    fn rbd_open(Handle, Text, *mut Handle, Text) -> c_int;
    fn rbd_open_by_id(Handle, Text, *mut Handle, Text) -> c_int;
    fn rbd_close(Handle) -> c_int;
    fn rbd_get_id(Handle, *mut u8, usize) -> c_int;
    fn rbd_get_block_name_prefix(Handle, *mut u8, usize) -> c_int;
    fn rbd_get_data_pool_id(Handle) -> i64;
    fn rbd_snap_get_id(Handle, Text, *mut u64) -> c_int;
    fn rbd_get_size(Handle, *mut u64) -> c_int;
    fn rbd_get_features(Handle, *mut u64) -> c_int;
    fn rbd_get_stripe_unit(Handle, *mut u64) -> c_int;
    fn rbd_get_stripe_count(Handle, *mut u64) -> c_int;
    fn rbd_stat(Handle, *mut ImageInfo, usize) -> c_int;
    fn rbd_resize2(
        Handle, u64, bool, extern "C" fn(u64, u64, Arg) -> c_int, Arg,
    ) -> c_int;
    fn rbd_config_image_list(Handle, *mut Setting, *mut c_int) -> c_int;
    fn rbd_config_image_list_cleanup(*mut Setting, c_int);
    fn rbd_update_watch(Handle, *mut u64, unsafe extern "C" fn(Arg), Arg) -> c_int;
    fn rbd_update_unwatch(Handle, u64) -> c_int;
    fn rbd_aio_create_completion(Arg, Completed, *mut Handle) -> c_int;
    fn rbd_aio_get_return_value(Handle) -> isize;
    fn rbd_aio_release(Handle);
    fn rbd_aio_readv(Handle, *const iovec, c_int, u64, Handle) -> c_int;
    fn rbd_aio_writev(Handle, *const iovec, c_int, u64, Handle) -> c_int;
    fn rbd_aio_write_zeroes(Handle, u64, usize, Handle, c_int, c_int) -> c_int;
    fn rbd_aio_compare_and_write(
        Handle, u64, usize, Bytes, Bytes, Handle, *mut u64, c_int,
    ) -> isize;
    fn rbd_aio_flush(Handle, Handle) -> c_int;

    fn rbd_list2(Handle, *mut ImageSpec, *mut usize) -> c_int;
    fn rbd_image_spec_list_cleanup(*mut ImageSpec, usize);
    fn rbd_image_options_create(*mut Handle);
    fn rbd_image_options_set_uint64(Handle, c_int, u64) -> c_int;
    fn rbd_image_options_destroy(Handle);
    fn rbd_create4(Handle, Text, u64, Handle) -> c_int;
    fn rbd_clone3(Handle, Text, Text, Handle, Text, Handle) -> c_int;
    fn rbd_rename(Handle, Text, Text) -> c_int;
    fn rbd_remove(Handle, Text) -> c_int;
    fn rbd_open_read_only(Handle, Text, *mut Handle, Text) -> c_int;
    fn rbd_get_create_timestamp(Handle, *mut timespec) -> c_int;
    fn rbd_get_parent(Handle, *mut LinkedImage, *mut SnapshotSpec) -> c_int;
    fn rbd_linked_image_spec_cleanup(*mut LinkedImage);
    fn rbd_snap_spec_cleanup(*mut SnapshotSpec);
    fn rbd_watchers_list(Handle, *mut Watcher, *mut usize) -> c_int;
    fn rbd_watchers_list_cleanup(*mut Watcher, usize);
    fn rbd_metadata_get(Handle, Text, *mut u8, *mut usize) -> c_int;
    fn rbd_metadata_set(Handle, Text, Text) -> c_int;
    fn rbd_metadata_remove(Handle, Text) -> c_int;
    fn rbd_snap_list(Handle, *mut SnapshotInfo, *mut c_int) -> c_int;
    fn rbd_snap_list_end(*mut SnapshotInfo);
    fn rbd_snap_get_namespace_type(Handle, u64, *mut c_int) -> c_int;
    fn rbd_snap_get_timestamp(Handle, u64, *mut timespec) -> c_int;
    fn rbd_snap_create(Handle, Text) -> c_int;
    fn rbd_snap_remove(Handle, Text) -> c_int;
    fn rbd_snap_rename(Handle, Text, Text) -> c_int;
    fn rbd_snap_rollback(Handle, Text) -> c_int;
    fn rbd_diff_iterate2(Handle, Text, u64, u64, u8, u8, Differs, Arg) -> c_int;
}

/// `rbd_image_info_t`.
#[repr(C)]
#[derive(Default)]
pub struct ImageInfo {
    size: u64,
    pub object_bytes: u64,
    rest: [u64; 18],
}

impl Api {
    /// Loads the libraries, unless that has been done.
    pub fn get() -> Result<&'static Self, libloading::Error> {
        static API: OnceLock<Api> = OnceLock::new();
        API.get().map_or_else(|| Self::load().map(|api| API.get_or_init(|| api)), Ok)
    }
}

/// For calls that report how far they have come.
pub extern "C" fn no_progress(_: u64, _: u64, _: Arg) -> c_int {
    0
}

/// Ceph returns a count, or an error number negated.
pub fn check(result: impl Into<i64>) -> io::Result<usize> {
    let result = result.into();
    let errno = || i32::try_from(-result).unwrap_or(libc::EIO);
    usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(errno()))
}

pub fn text(text: &str) -> io::Result<CString> {
    Ok(CString::new(text)?)
}

pub fn optional(text: Option<&CString>) -> Text {
    text.map_or(ptr::null(), |text| text.as_ptr())
}

/// The text that `fill` puts into a buffer of the length that it is given.
pub fn fetch_text(fill: impl FnOnce(*mut u8, usize) -> c_int) -> io::Result<String> {
    let mut buffer = [0; 256];
    check(fill(buffer.as_mut_ptr(), buffer.len()))?;
    let bytes = buffer.split(|&byte| byte == 0).next().unwrap_or_default();
    Ok(String::from_utf8_lossy(bytes).into_owned())
}
