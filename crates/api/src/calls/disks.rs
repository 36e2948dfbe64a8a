//! Listing disks, and moving them to other storage.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

calls! {
    /// Asks for every disk, in the order of their names.
    ListDisks = "longbus_get_disks" -> Vec<ListedDisk> {}

    /// Starts to copy a disk to other storage, which then takes its place. It does not wait.
    MoveDisk = "longbus_move_disk" -> Move {
        /// The disk's name or UUID, or its storage.
        from: String,
        /// Storage as `longbus serve` takes it, or the name of a disk that nothing uses.
        to: String,
        /// Where relative paths start. By default, in the server's own folder.
        folder: Option<PathBuf>,
        /// The most that the move reads in a second.
        max_bytes_per_second: Option<u64>,
        /// What the destination holds may be erased.
        #[serde(default)]
        overwrite: bool,
    }

    /// Asks about a disk's latest move.
    GetMove = "longbus_get_move" -> Move {
        /// The disk's name or UUID, or its storage.
        name: String,
        /// Where a relative path starts.
        folder: Option<PathBuf>,
    }

    /// Ends a disk's move, unless it has come to its switch, and says how it ended.
    CancelMove = "longbus_cancel_move" -> Move {
        /// The disk's name or UUID, or its storage.
        name: String,
        /// Where a relative path starts.
        folder: Option<PathBuf>,
    }
}

/// An entry of the reply to [`ListDisks`].
#[derive(Debug, Deserialize, Serialize)]
pub struct ListedDisk {
    /// What calls know it by.
    pub name: String,
    /// Where its bytes are, such as a path.
    pub storage: String,
    /// None until it has been opened.
    pub uuid: Option<Uuid>,
    /// The capacity that hosts see. None while it is not open.
    pub size_bytes: Option<u64>,
    /// 512 or 4096.
    pub block_bytes: u32,
    /// The subsystem that serves it.
    pub subsystem: Option<String>,
    /// Its number there.
    pub nsid: Option<u32>,
    /// Why hosts cannot use it.
    pub offline: Option<String>,
    /// Its latest move in this process.
    #[serde(rename = "move")]
    pub latest_move: Option<Move>,
}

/// How far the move of a disk has come.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Move {
    /// The disk's name, which stays.
    pub name: String,
    /// The storage that it leaves.
    pub from: String,
    /// The storage that it goes to.
    pub to: String,
    /// What is being done.
    pub state: MoveState,
    /// How far through the disk that has come.
    pub done_bytes: u64,
    /// Where it ends.
    pub total_bytes: u64,
    /// Why it has failed.
    pub error: Option<String>,
    /// It is done, and the configuration file or the command line still names `from`.
    pub still_declared: bool,
}

/// The states of a [`Move`], in their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MoveState {
    /// The destination is being read, to see that it holds no data.
    Checking,
    /// The destination is being erased.
    Erasing,
    /// Data is being copied, and hosts' changes go to both sides.
    Copying,
    /// The destination is taking over.
    Switching,
    /// The disk is on the destination.
    Done,
    /// The disk is still on its source, as was asked.
    Cancelled,
    /// The disk is still on its source, after an error.
    Failed,
}

impl MoveState {
    /// Whether nothing more will happen.
    pub fn is_over(self) -> bool {
        matches!(self, Self::Done | Self::Cancelled | Self::Failed)
    }
}
