//! A connection to a cluster, and the objects of its pools. Most calls wait for the cluster, for
//! as long as that takes.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::{env, ptr, slice};

use crate::ffi::{self, Api, Handle, check, text};
use crate::options::{FIXED, Options};

/// How long a gateway that was shut out stays on the blocklist: ten years, which no frozen
/// process outlasts.
const BLOCKLIST_SECONDS: u32 = 315_360_000;
/// The attribute that holds an object's [`Stamp`].
const STAMP: &CStr = c"stamp";
/// Settings that only [`Options::ceph`] overrides.
const PREFERRED: [(&str, &str); 3] = [
    ("client_mount_timeout", "15"),
    ("rbd_io_scheduler", "none"),
    // This saves a hop through librbd's queue. Only the objecter's limits, which are off, could
    // make a call wait without it.
    ("rbd_non_blocking_aio", "false"),
];

/// Tells one version of an object from every other.
pub type Stamp = [u8; 24];

/// Why an image cannot be opened, and what to do about it.
#[derive(Debug)]
pub struct Refusal {
    pub kind: ErrorKind,
    pub cause: String,
    pub remedy: String,
}

impl Refusal {
    pub fn new(kind: ErrorKind, cause: impl Display, remedy: impl Display) -> Self {
        Self { kind, cause: cause.to_string(), remedy: remedy.to_string() }
    }

    /// For a failure of `action`.
    pub fn of(action: impl Display, remedy: impl Display) -> impl FnOnce(io::Error) -> Self {
        move |error| Self::new(error.kind(), format!("cannot {action}: {error}"), remedy)
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        let remedy = "check the cluster, and that the user has \"profile rbd\" for the pool";
        Self::new(error.kind(), error, remedy)
    }
}

pub struct Client {
    pub api: &'static Api,
    handle: Handle,
}

impl Client {
    pub fn connect(options: &Options) -> Result<Arc<Self>, Refusal> {
        let api = Api::get().map_err(|error| {
            Refusal::new(ErrorKind::Unsupported, error, "install librbd1, of Ceph 16.2 or later")
        })?;
        let arguments = env::var("CEPH_ARGS").unwrap_or_default();
        let user = options.user(&arguments).map(text).transpose()?;
        let mut handle = Handle::NONE;
        // SAFETY: the name is null or ends in a zero.
        check(unsafe { (api.rados_create)(&mut handle, ffi::optional(user.as_ref())) })?;
        let client = Self { api, handle };
        client.configure(options)?;
        // SAFETY: the handle is live, and this is its only connect.
        check(unsafe { (api.rados_connect)(handle) }).map_err(Refusal::of(
            "connect to Ceph",
            "check the monitors' addresses in CEPH_CONF, the user and its keyring",
        ))?;
        Ok(Arc::new(client))
    }

    fn configure(&self, options: &Options) -> Result<(), Refusal> {
        let path = options.ceph.get("conf").map(|path| text(path)).transpose()?;
        // SAFETY: the path is null or ends in a zero.
        let read =
            unsafe { (self.api.rados_conf_read_file)(self.handle, ffi::optional(path.as_ref())) };
        // Ceph's usual places may all be empty, but a file that was named must be there.
        let named = options.ceph.get("conf").cloned().or(env::var("CEPH_CONF").ok());
        if read != -libc::ENOENT || named.is_some() {
            let file = named.unwrap_or_else(|| "ceph.conf".to_owned());
            check(read)
                .map_err(Refusal::of(format!("read {file:?}"), "check conf or CEPH_CONF"))?;
        }
        // SAFETY: null stands for CEPH_ARGS.
        check(unsafe { (self.api.rados_conf_parse_env)(self.handle, ptr::null()) })
            .map_err(Refusal::of("use CEPH_ARGS", "correct it"))?;
        let given = options.ceph.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let given = given.filter(|(name, _)| !matches!(*name, "conf" | "user"));
        for (name, value) in PREFERRED.into_iter().chain(given).chain(FIXED) {
            let key = text(name)?;
            let value = text(value)?;
            // SAFETY: both end in a zero.
            if unsafe { (self.api.rados_conf_set)(self.handle, key.as_ptr(), value.as_ptr()) } < 0 {
                let cause = format!("Ceph does not take the setting {name:?} = {value:?}");
                return Err(Refusal::new(ErrorKind::InvalidInput, cause, "correct it"));
            }
        }
        Ok(())
    }

    pub fn cluster_id(&self) -> io::Result<String> {
        // SAFETY: the buffer has that length.
        ffi::fetch_text(|buffer, len| unsafe {
            (self.api.rados_cluster_fsid)(self.handle, buffer, len)
        })
    }

    /// No other client of the cluster ever has it.
    pub fn id(&self) -> u64 {
        // SAFETY: the handle is connected.
        unsafe { (self.api.rados_get_instance_id)(self.handle) }
    }

    /// What the blocklist would know this client by.
    pub fn address(&self) -> io::Result<String> {
        let mut address = ptr::null_mut();
        // SAFETY: the handle is connected.
        check(unsafe { (self.api.rados_getaddrs)(self.handle, &mut address) })?;
        // SAFETY: the call succeeded, so this is text from `strdup`.
        let copy = unsafe { CStr::from_ptr(address) }.to_string_lossy().into_owned();
        // SAFETY: it is ours, and no longer borrowed.
        unsafe { libc::free(address.cast()) };
        Ok(copy)
    }

    pub fn blocklist(&self, address: &str) -> io::Result<()> {
        let address = text(address)?;
        // SAFETY: the address ends in a zero, and is only read.
        check(unsafe {
            (self.api.rados_blocklist_add)(self.handle, address.as_ptr(), BLOCKLIST_SECONDS)
        })
        .map(drop)
    }

    /// Afterwards no OSD serves this client before it knows of the present blocklist.
    pub fn await_latest_map(&self) -> io::Result<()> {
        // SAFETY: the handle is connected.
        check(unsafe { (self.api.rados_wait_for_latest_osdmap)(self.handle) }).map(drop)
    }

    pub fn pool_id(&self, name: &str) -> io::Result<i64> {
        let name = text(name)?;
        // SAFETY: the name ends in a zero.
        let id = unsafe { (self.api.rados_pool_lookup)(self.handle, name.as_ptr()) };
        check(id).map(|_| id)
    }

    /// The answer to a command in JSON, such as the `ceph` program sends.
    pub fn ask_monitor(&self, command: &CStr) -> io::Result<Vec<u8>> {
        let mut answer = ptr::null_mut();
        let mut len = 0;
        // SAFETY: there is one command, which ends in a zero, and no input. Ceph leaves out the
        // status text, having nowhere to put it.
        let result = unsafe {
            (self.api.rados_mon_command)(
                self.handle,
                &command.as_ptr(),
                1,
                c"".as_ptr().cast(),
                0,
                &mut answer,
                &mut len,
                ptr::null_mut(),
                ptr::null_mut(),
            )
        };
        let mut copy = Vec::new();
        if !answer.is_null() {
            // SAFETY: the answer is Ceph's own, of that length, and is freed after its last use.
            unsafe {
                copy.extend_from_slice(slice::from_raw_parts(answer.cast::<u8>(), len));
                (self.api.rados_buffer_free)(answer);
            }
        }
        check(result).map(|_| copy)
    }

    /// Waits for the callbacks of watches that have ended.
    pub fn flush_watches(&self) {
        // SAFETY: the handle is connected. This cannot fail.
        unsafe { (self.api.rados_watch_flush)(self.handle) };
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // SAFETY: each pool keeps its client, so none is left.
        unsafe { (self.api.rados_shutdown)(self.handle) };
    }
}

/// A namespace of a pool.
pub struct Pool {
    pub client: Arc<Client>,
    pub handle: Handle,
}

impl Pool {
    pub fn open(client: &Arc<Client>, id: i64, namespace: Option<&str>) -> io::Result<Self> {
        let api = client.api;
        let namespace = text(namespace.unwrap_or_default())?;
        let mut handle = Handle::NONE;
        // SAFETY: the client is connected.
        check(unsafe { (api.rados_ioctx_create2)(client.handle, id, &mut handle) })?;
        // SAFETY: the name ends in a zero, and no other thread has the handle yet.
        unsafe { (api.rados_ioctx_set_namespace)(handle, namespace.as_ptr()) };
        Ok(Self { client: client.clone(), handle })
    }

    /// Has changes made, or refused, even when the pool is full. They would wait otherwise.
    pub fn trying_when_full(self) -> Self {
        // SAFETY: no other thread has the handle yet.
        unsafe { (self.client.api.rados_set_pool_full_try)(self.handle) };
        self
    }

    /// Reads up to `most` bytes of an object at one instant.
    pub fn read(&self, object: &CStr, most: usize) -> io::Result<Vec<u8>> {
        let read = self.client.api.rados_read;
        let mut bytes = vec![0; most];
        // SAFETY: the buffer has that length.
        let len =
            check(unsafe { read(self.handle, object.as_ptr(), bytes.as_mut_ptr(), most, 0) })?;
        bytes.truncate(len);
        Ok(bytes)
    }

    pub fn remove(&self, object: &CStr) -> io::Result<()> {
        // SAFETY: the name ends in a zero.
        check(unsafe { (self.client.api.rados_remove)(self.handle, object.as_ptr()) }).map(drop)
    }

    /// The stamp that an object was last [stored](Self::store) with.
    pub fn stamp(&self, object: &CStr) -> io::Result<Stamp> {
        let get = self.client.api.rados_getxattr;
        let mut stamp = [0; _];
        // SAFETY: the buffer has that length.
        check(unsafe {
            get(self.handle, object.as_ptr(), STAMP.as_ptr(), stamp.as_mut_ptr(), stamp.len())
        })?;
        Ok(stamp)
    }

    /// Stores an object with the stamp `new`. Returns false, having done nothing, unless it has the
    /// stamp `old`; or for none, unless it does not exist.
    pub fn store(
        &self,
        object: &CStr,
        (old, new): (Option<Stamp>, Stamp),
        contents: &[u8],
    ) -> io::Result<bool> {
        let change = Change::new(self.client.api);
        let api = change.api;
        let op = change.handle;
        let name = STAMP.as_ptr();
        let len = new.len();
        // SAFETY: the operation is live, and copies the bytes, which have the lengths given.
        let result = unsafe {
            match old {
                None => (api.rados_write_op_create)(op, ffi::CREATE_EXCLUSIVE, ptr::null()),
                Some(old) => {
                    (api.rados_write_op_cmpxattr)(op, name, ffi::XATTR_EQUALS, old.as_ptr(), len)
                }
            }
            (api.rados_write_op_setxattr)(op, name, new.as_ptr(), len);
            (api.rados_write_op_write_full)(op, contents.as_ptr(), contents.len());
            (api.rados_write_op_operate)(op, self.handle, object.as_ptr(), ptr::null_mut(), 0)
        };
        match -result {
            libc::EEXIST | libc::ECANCELED => Ok(false),
            _ => check(result).map(|_| true),
        }
    }

    /// Sends `message` to all who watch an object, and waits up to `seconds` for their answers.
    pub fn notify(&self, object: &CStr, message: &[u8], seconds: u64) -> io::Result<Answers> {
        let api = self.client.api;
        let mut reply = ptr::null_mut();
        let mut len = 0;
        let message_len = message.len().try_into().map_err(io::Error::other)?;
        // SAFETY: the message has that length.
        let result = unsafe {
            (api.rados_notify2)(
                self.handle,
                object.as_ptr(),
                message.as_ptr(),
                message_len,
                seconds * 1000,
                &mut reply,
                &mut len,
            )
        };
        let mut acks = ptr::null_mut();
        let mut count = 0;
        let mut late = ptr::null_mut();
        let mut late_count = 0;
        let mut answers =
            Answers { by_client: BTreeMap::new(), timed_out: result == -libc::ETIMEDOUT };
        // SAFETY: the reply is Ceph's own, of that length. So are the lists made from it, which are
        // read only up to their counts, and freed after their last use.
        unsafe {
            let decode = api.rados_decode_notify_response;
            if len > 0 && decode(reply, len, &mut acks, &mut count, &mut late, &mut late_count) == 0
            {
                let acks_given = if count == 0 { &[] } else { slice::from_raw_parts(acks, count) };
                for ack in acks_given.iter().filter(|ack| ack.payload_len > 0) {
                    let len = ack.payload_len.try_into().unwrap_or(0);
                    let answer = slice::from_raw_parts(ack.payload, len);
                    answers.by_client.insert(ack.client, answer.to_vec());
                }
                (api.rados_free_notify_response)(acks, count, late);
            }
            (api.rados_buffer_free)(reply);
        }
        check(if answers.timed_out { 0 } else { result }).map(|_| answers)
    }

    /// Answers a notification, without waiting. One that is lost counts as silence.
    pub fn answer(&self, object: &CStr, notification: u64, watch: u64, answer: &[u8]) {
        let ack = self.client.api.rados_notify_ack;
        let len = answer.len().try_into().unwrap_or(0);
        // SAFETY: the answer has that length, and is copied.
        let _: c_int =
            unsafe { ack(self.handle, object.as_ptr(), notification, watch, answer.as_ptr(), len) };
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: whatever uses the handle keeps the pool.
        unsafe { (self.client.api.rados_ioctx_destroy)(self.handle) };
    }
}

/// What came of a notification.
pub struct Answers {
    /// None is empty.
    pub by_client: BTreeMap<u64, Vec<u8>>,
    /// Some watcher did not answer.
    pub timed_out: bool,
}

/// Steps that an OSD takes on one object, all or none.
pub struct Change {
    api: &'static Api,
    pub handle: Handle,
}

impl Change {
    pub fn new(api: &'static Api) -> Self {
        // SAFETY: this only allocates.
        Self { api, handle: unsafe { (api.rados_create_write_op)() } }
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        // SAFETY: the handle is ours. Ceph has taken what it needs from one that was submitted.
        unsafe { (self.api.rados_release_write_op)(self.handle) };
    }
}
