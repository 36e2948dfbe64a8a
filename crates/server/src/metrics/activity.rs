//! Which namespaces and hosts are worth their traffic's series, where there are thousands.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use longbus_api::snapshot::Io;

/// So many of the busiest are shown however long they have been idle.
const ALWAYS_SHOWN: usize = 128;
/// Any other is shown for this long after a scrape has found that it did something.
const IDLE_AFTER: Duration = Duration::from_secs(15 * 60);

/// By each one's labels: how many commands it had, and when that was last seen to change.
#[derive(Default)]
pub struct Activity(HashMap<String, (u64, Option<Instant>)>);

impl Activity {
    /// Says of each, in order, whether to show it.
    pub fn shown<'a>(
        &mut self,
        all: impl Iterator<Item = (&'a String, &'a Io)>,
        now: Instant,
    ) -> Vec<bool> {
        let (earlier, mut shown, mut counts) =
            (std::mem::take(&mut self.0), Vec::new(), Vec::new());
        for (labels, io) in all {
            let count = io.read.count + io.write.count + io.other.count + io.errors;
            let changed = match earlier.get(labels) {
                Some(&(before, changed)) if before == count => changed,
                // The first scrape has nothing to compare with.
                None if count == 0 || earlier.is_empty() => None,
                _ => Some(now),
            };
            counts.push((Reverse(count), shown.len()));
            shown.push(changed.is_some_and(|at| now - at < IDLE_AFTER));
            self.0.insert(labels.clone(), (count, changed));
        }
        counts.sort_unstable();
        counts.iter().take(ALWAYS_SHOWN).for_each(|&(_, at)| shown[at] = true);
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_busiest_are_always_shown_and_others_while_they_are_active() {
        let (mut activity, start) = (Activity::default(), Instant::now());
        let io = |errors| Io { errors, ..Io::default() };
        let mut all: Vec<_> = (0..1000).map(|at| (at.to_string(), io(1000 - at))).collect();
        let mut shown = |all: &[(String, Io)], minutes: u64| {
            let now = start + Duration::from_secs(minutes * 60);
            let shown = activity.shown(all.iter().map(|(labels, io)| (labels, io)), now);
            (0..1000).filter(|&at| shown[at]).collect::<Vec<_>>()
        };
        let busiest = Vec::from_iter(0..ALWAYS_SHOWN);
        assert_eq!(shown(&all, 0), busiest);
        all[900].1.read.count += 1;
        for minutes in [1, 15] {
            assert_eq!(shown(&all, minutes), [&busiest[..], &[900]].concat());
        }
        assert_eq!(shown(&all, 16), busiest);
    }
}
