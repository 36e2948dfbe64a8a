//! Regions and windows, and the checks that every access to memory passes.

use std::collections::hash_map;
use std::ops::Range;

use crate::table::Table;
use crate::work::{Access, Bind, Failure, Host, Refusal, Segment};

/// The keys of one adapter. The upper 24 bits of a key name its region or window.
///
/// The caller picks the keys, and should pick them at random: they are all that a peer needs.
#[derive(Debug, Default)]
pub struct Keys {
    entries: Table<Entry>,
    bound_windows: usize,
}

#[derive(Debug)]
struct Entry {
    key: u32,
    domain: u32,
    range: Range<usize>,
    access: Access,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Region,
    FreeWindow,
    BoundWindow { queue_pair: u32, region: u32 },
}

/// The queue pair on whose behalf memory is used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct User {
    pub(crate) queue_pair: u32,
    pub(crate) domain: u32,
}

impl Entry {
    #[inline]
    fn allows(&self, address: usize, len: usize, access: Access) -> bool {
        let inside = address.checked_add(len).is_some_and(|end| end <= self.range.end);
        inside && self.range.start <= address && self.access.contains(access)
    }
}

impl Keys {
    /// Registers a range of the host's memory.
    pub fn add_region(
        &mut self,
        key: u32,
        domain: u32,
        range: Range<usize>,
        access: Access,
    ) -> Result<(), Refusal> {
        self.add(Entry { key, domain, range, access, kind: Kind::Region })
    }

    /// Makes a window, which grants nothing until it is bound.
    pub fn add_window(&mut self, key: u32, domain: u32) -> Result<(), Refusal> {
        self.add(Entry {
            key,
            domain,
            range: 0..0,
            access: Access::empty(),
            kind: Kind::FreeWindow,
        })
    }

    fn add(&mut self, entry: Entry) -> Result<(), Refusal> {
        let hash_map::Entry::Vacant(slot) = self.entries.entry(entry.key >> 8) else {
            return Err(Refusal::Taken);
        };
        slot.insert(entry);
        Ok(())
    }

    /// Removes a window, or a region and the bindings onto it. Nothing uses it from now on.
    pub fn remove(&mut self, key: u32) {
        match self.entries.remove(&(key >> 8)) {
            Some(Entry { kind: Kind::Region, key, .. }) => self.unbind(|_, region| region == key),
            Some(Entry { kind: Kind::BoundWindow { .. }, .. }) => self.bound_windows -= 1,
            _ => {}
        }
    }

    /// Frees each bound window whose queue pair and region match.
    pub(crate) fn unbind(&mut self, matches: impl Fn(u32, u32) -> bool) {
        if self.bound_windows == 0 {
            return;
        }
        for entry in self.entries.values_mut() {
            if let Kind::BoundWindow { queue_pair, region } = entry.kind
                && matches(queue_pair, region)
            {
                entry.kind = Kind::FreeWindow;
                self.bound_windows -= 1;
            }
        }
    }

    #[inline]
    fn find(&self, key: u32, domain: u32) -> Option<&Entry> {
        self.entries.get(&(key >> 8)).filter(|entry| entry.key == key && entry.domain == domain)
    }

    #[inline]
    fn region(&self, key: u32, domain: u32) -> Option<&Entry> {
        self.find(key, domain).filter(|entry| entry.kind == Kind::Region)
    }

    /// Checks a peer's access, and returns the local address.
    #[inline]
    pub(crate) fn remote(
        &self,
        user: User,
        key: u32,
        address: u64,
        len: u32,
        access: Access,
    ) -> Option<usize> {
        let entry = self.find(key, user.domain)?;
        let usable = match entry.kind {
            Kind::Region => true,
            Kind::FreeWindow => false,
            Kind::BoundWindow { queue_pair, .. } => queue_pair == user.queue_pair,
        };
        let address = usize::try_from(address).ok()?;
        (usable && entry.allows(address, len as usize, access)).then_some(address)
    }

    pub(crate) fn bind(&mut self, user: User, bind: &Bind) -> Result<(), Failure> {
        let mut needed = Access::WINDOW_BIND;
        let writes = bind.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        needed.set(Access::LOCAL_WRITE, writes);
        self.region(bind.region, user.domain)
            .filter(|region| region.allows(bind.address, bind.len, needed))
            .ok_or(Failure::WindowBind)?;
        let window = (self.entries.get_mut(&(bind.key >> 8)))
            .filter(|entry| entry.kind == Kind::FreeWindow && entry.domain == user.domain)
            .ok_or(Failure::WindowBind)?;
        window.key = bind.key;
        window.range = bind.address..bind.address + bind.len;
        window.access = bind.access;
        window.kind = Kind::BoundWindow { queue_pair: user.queue_pair, region: bind.region };
        self.bound_windows += 1;
        Ok(())
    }

    /// Frees a window that `user` bound. Returns whether there was one.
    pub(crate) fn invalidate(&mut self, user: User, key: u32) -> bool {
        let window = self.entries.get_mut(&(key >> 8)).filter(|entry| entry.key == key);
        let Some(Entry { kind, .. }) = window else { return false };
        let ours =
            matches!(*kind, Kind::BoundWindow { queue_pair, .. } if queue_pair == user.queue_pair);
        if ours {
            *kind = Kind::FreeWindow;
            self.bound_windows -= 1;
        }
        ours
    }

    /// A scatter-gather list, to be checked against the regions of `domain`.
    #[inline]
    pub(crate) fn list<'a>(&'a self, domain: u32, segments: &'a [Segment]) -> List<'a> {
        List { keys: self, domain, segments }
    }
}

/// Copies to and from a scatter-gather list. Each piece is checked when it is touched, since its
/// region may have gone after the request was posted.
pub(crate) struct List<'a> {
    keys: &'a Keys,
    domain: u32,
    segments: &'a [Segment],
}

impl List<'_> {
    #[inline]
    fn check_one(&self, segment: &Segment, access: Access) -> Result<(), Failure> {
        let region = self.keys.region(segment.key, self.domain);
        let allows = |region: &Entry| region.allows(segment.address, segment.len as usize, access);
        if region.is_some_and(allows) { Ok(()) } else { Err(Failure::LocalProtection) }
    }

    #[inline]
    pub(crate) fn check(&self, access: Access) -> Result<(), Failure> {
        let mut used = self.segments.iter().filter(|segment| segment.len > 0);
        used.try_for_each(|segment| self.check_one(segment, access))
    }

    /// Calls `copy` with the address of each piece of `range`, and the piece's place in it.
    #[inline]
    fn walk(
        &self,
        range: Range<usize>,
        access: Access,
        mut copy: impl FnMut(usize, Range<usize>),
    ) -> Result<(), Failure> {
        let mut skip = range.start;
        let mut done = 0;
        for segment in self.segments {
            let start = skip.min(segment.len as usize);
            let len = (segment.len as usize - start).min(range.len() - done);
            skip -= start;
            if len > 0 {
                self.check_one(segment, access)?;
                copy(segment.address + start, done..done + len);
                done += len;
            }
        }
        if done == range.len() { Ok(()) } else { Err(Failure::LocalLength) }
    }

    #[inline]
    pub(crate) fn gather(
        &self,
        host: &mut impl Host,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), Failure> {
        let range = offset..offset + into.len();
        self.walk(range, Access::empty(), |address, part| host.read(address, &mut into[part]))
    }

    #[inline]
    pub(crate) fn scatter(
        &self,
        host: &mut impl Host,
        offset: usize,
        from: &[u8],
    ) -> Result<(), Failure> {
        let range = offset..offset + from.len();
        self.walk(range, Access::LOCAL_WRITE, |address, part| host.write(address, &from[part]))
    }
}
