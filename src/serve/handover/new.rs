//! The side of a process that takes over. Until it has confirmed, it writes to no disk or host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::mem::ManuallyDrop;
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io, process};

use anyhow::{Context, Result, bail};
use longbus_block::{Backend, FileDisk, MemoryDisk};
use longbus_target::handover::Parcel;
use longbus_wire::Address;

use super::channel::Channel;
use super::old::Estate;
use super::{Fault, Message, Offer, OpenDisk, VARIABLE, grow_descriptor_table};
use crate::config::{Disk, Key, Storage};
use crate::rpc::socket::{self, Socket};
use crate::serve::effects::{Effects, Inherited, file_options};
use crate::serve::flags::Flags;
use crate::serve::state::Store;
use crate::serve::{Args, Server, Source, Started};

/// For the I/O threads to start.
const PAUSE_PATIENCE: Duration = Duration::from_secs(30);

/// The process that is being replaced.
pub struct Predecessor {
    channel: Channel,
    /// What could not start while that process had it.
    postponed: BTreeSet<Key>,
}

/// Disks whose locks are the old process's too. If the upgrade fails, they are never dropped.
type Files = ManuallyDrop<BTreeMap<String, Arc<FileDisk>>>;

impl Predecessor {
    /// The one that started this process, if any did.
    pub fn find() -> Result<Option<Self>> {
        if env::var_os(VARIABLE).is_none() {
            return Ok(None);
        }
        let socket = io::stdin().as_fd().try_clone_to_owned()?;
        Ok(Some(Self { channel: Channel::new(socket.into()), postponed: BTreeSet::new() }))
    }

    /// Returns once this process serves. After a failure it tells the old one, and exits.
    pub fn take_over(&mut self, args: &Args) -> Started {
        self.try_take_over(args).unwrap_or_else(|error| {
            let reason = format!("{error:#}");
            if self.channel.say(&Message::Failed { reason }).is_err() {
                eprintln!("longbus: cannot take over from a running server: {error:#}");
            }
            process::exit(1)
        })
    }

    fn try_take_over(&mut self, args: &Args) -> Result<Started> {
        let (Message::Offer(offer), parcel) = self.channel.receive()? else { bail!(OUT_OF_TURN) };
        grow_descriptor_table(&self.channel, offer.descriptors);
        let mut descriptors = parcel.descriptors.into_iter();
        let mut take = |present: bool| {
            present.then(|| descriptors.next().context("a descriptor is missing")).transpose()
        };
        let store = take(offer.state_folder)?.zip(args.state_dir.as_deref());
        let store = store.map(|(folder, path)| Store::inherit(folder.into(), path)).transpose()?;
        let control = take(offer.control.is_some())?.zip(offer.control);
        let metrics = take(offer.metrics)?.map(TcpListener::from);
        let (mut inherited, mut files) = (Inherited::default(), Files::default());
        for open in &offer.disks {
            let own = descriptors.by_ref().take(open.descriptors).collect();
            let backend = inherit(offer.saved.model.disk(&open.name)?, open, own, &mut files)?;
            inherited.disks.insert(open.name.clone(), backend);
        }
        let ports = Parcel::new(parcel.bytes, descriptors.collect());
        let (server, source) = self.prepare(args, *offer, store, inherited, ports)?;

        let version = env!("CARGO_PKG_VERSION").to_owned();
        self.channel.say(&Message::Ready { pid: process::id(), version })?;
        let (Message::State { faults }, parcel) = self.channel.receive()? else {
            bail!(OUT_OF_TURN)
        };
        for (file, fault) in faults.iter().filter_map(|(name, it)| Some((files.get(name)?, it))) {
            file.inherit_fault(match fault {
                Fault::Shrunk => longbus_block::Error::Shrunk,
                Fault::SyncFailed => longbus_block::Error::SyncFailed,
            });
        }
        server.effects.target.restore(parcel)?;
        self.channel.say(&Message::Confirmed)?;
        server.effects.target.resume();

        drop(ManuallyDrop::into_inner(files));
        if let Err(error) = server.save_all() {
            tracing::error!("{error}");
        }
        let path = args.control.clone().or_else(socket::default_path);
        let control = control.zip(path).map(|((own, inode), at)| Socket::inherit(own, at, inode));
        Ok(Started { server, source, control, metrics })
    }

    /// Opens all that the old process serves, and leaves it paused.
    fn prepare(
        &mut self,
        args: &Args,
        Offer { saved, target, offline, ports: addresses, .. }: Offer,
        store: Option<Store>,
        mut inherited: Inherited,
        ports: Parcel,
    ) -> Result<(Server, Source)> {
        let flags = Flags::read(args, &saved.declared)?;
        let source = Source { flags, config: args.config.clone(), target };
        for (asked, bound) in addresses {
            inherited.ports.insert(asked.parse()?, bound.parse()?);
        }
        let bound = inherited.ports.clone();
        let effects = Effects::new(source.options(args)?, args.state_dir.clone(), inherited)?;
        effects.target.pause(PAUSE_PATIENCE)?;
        let fixed = effects.target.restore_ports(ports)?;
        let is_fixed = |at: &Address| bound.get(at).is_some_and(|at| fixed.contains(at));
        let must_wait =
            |key: &Key| matches!(key, Key::Listener(at, _) if is_fixed(at)) || *key == Key::Mdns;
        self.postponed = saved.model.objects().map(|one| one.key()).filter(must_wait).collect();
        let offline = BTreeSet::from_iter(offline);
        Ok((Server::take_over(effects, store, saved, &self.postponed, &offline)?, source))
    }

    /// Opens what the old process could not pass on, once it has let go, and waits for its end.
    pub fn see_off(mut self, server: &Server, estate: Estate) {
        let released = self.channel.receive().is_ok();
        let offline = self.reopen(server);
        server.succession.allow(estate);
        if released && self.channel.say(&Message::Serving { offline }).is_ok() {
            // Its end frees whatever it failed to close.
            while self.channel.receive().is_ok() {}
            self.reopen(server);
        }
    }

    /// Returns what is still offline. The server has logged why.
    fn reopen(&mut self, server: &Server) -> Vec<String> {
        if !self.postponed.is_empty()
            && let Err(error) = server.reload(None)
        {
            tracing::error!("cannot open what the old process had: {error}");
        }
        self.postponed.retain(|key| server.current().offline.contains_key(key));
        self.postponed.iter().map(|key| format!("{key} is offline; see the server's log")).collect()
    }
}

const OUT_OF_TURN: &str = "the old process spoke out of turn";

fn inherit(
    disk: &Disk,
    open: &OpenDisk,
    descriptors: Vec<OwnedFd>,
    files: &mut Files,
) -> Result<Arc<dyn Backend>> {
    let Storage::File { path, .. } = &disk.storage else {
        return Ok(Arc::new(MemoryDisk::inherit(descriptors, disk.block_bytes)?));
    };
    let file = File::from(descriptors.into_iter().next().context("a descriptor is missing")?);
    let uuid = disk.uuid.context("an open disk has no UUID")?;
    let file = Arc::new(FileDisk::inherit(file, path, &file_options(disk), uuid, open.size_bytes)?);
    files.insert(open.name.clone(), file.clone());
    Ok(file)
}
