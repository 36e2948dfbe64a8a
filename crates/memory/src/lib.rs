//! Page-aligned memory that can be registered with a device or handed to the kernel.
//!
//! This crate is not meant to be used alone. It is public because the other Longbus libraries take
//! and return its types.
//!
//! | Type | Who may touch the bytes | Threads |
//! |---|---|---|
//! | [`Region`] | Nobody: it only keeps a mapping alive, for registration | Any |
//! | [`Buffer`], [`Buffers`] | Their one owner, as slices | Can be sent |
//! | [`SharedMemory`] | Every thread, by copying in and out | Any |
//! | [`Lease`] | Its holder, by copying or through [`Gather`] | One |
//!
//! A [`Pool`] hands out buffers of one size through one [`Cache`] per thread.
//!
//! ```
//! use longbus_memory::{Buffers, Pool};
//!
//! let pool = Pool::new(8, 4096)?;
//! let mut cache = pool.cache(4);
//! let mut data = Buffers::new();
//! assert!(cache.take(6000, &mut data));
//! data.write_at(4090, b"across two buffers");
//! cache.give(&mut data);
//! # Ok::<(), std::io::Error>(())
//! ```

mod buffer;
mod gather;
mod pool;
mod racing;
mod region;
mod shared;
mod streaming;

pub use buffer::{Buffer, Buffers};
pub use gather::Gather;
pub use pool::{Cache, Pool};
pub use racing::copy_racing;
pub use region::{HUGE_PAGE_BYTES, PAGE_BYTES, Region};
pub use shared::{Lease, Lender, SharedMemory};
pub use streaming::publish_writes;
