//! Methods about disks of any kind.

use serde_json::Value;

calls! {
    /// Describes disks.
    GetBdevs = "bdev_get_bdevs" -> Value {
        /// A disk's name or UUID. By default, all.
        name: Option<String>,
    }

    /// Gives the counters of disks. By default, of all.
    GetIostat = "bdev_get_iostat" -> Value {
        /// A disk's name or UUID.
        name: Option<String>,
        /// More of them.
        names: Option<Vec<String>>,
    }

    /// Limits what a disk's namespace may do in a second. Zero lifts a limit, and `None` keeps it.
    SetQosLimit = "bdev_set_qos_limit" -> bool {
        /// The disk's name.
        name: String,
        /// Commands.
        rw_ios_per_sec: Option<u64>,
        /// MiB in both directions.
        rw_mbytes_per_sec: Option<u64>,
        /// MiB read.
        r_mbytes_per_sec: Option<u64>,
        /// MiB written.
        w_mbytes_per_sec: Option<u64>,
    }
}
