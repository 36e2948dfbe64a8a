//! Which changes wait for an inquiry of the other gateways, and which hosts need none.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use longbus_block::{Change, Inquiry};

/// The most changes in one inquiry.
const MOST_CHANGES: usize = 1024;
/// A change that comes this long after its host was found absent has that looked at again.
const RENEW_AFTER: Duration = Duration::from_millis(400);

/// A change that has been offered.
#[derive(Debug)]
pub struct Ticket {
    pub change: Change,
    /// When it was first offered.
    pub came: Duration,
    /// The number of the inquiry that has it.
    inquiry: Option<u64>,
}

impl Ticket {
    pub fn new(change: Change, came: Duration) -> Self {
        Self { change, came, inquiry: None }
    }
}

#[derive(Debug, Default)]
pub struct Clearances {
    /// What the next inquiry will ask about.
    waiting: Vec<Change>,
    /// How many inquiries have begun.
    begun: u64,
    /// The number of the last that succeeded.
    succeeded: u64,
    /// When the present one began.
    began: Option<Duration>,
    /// Hosts that no other gateway had, each with the start of the inquiry that showed it.
    absent: BTreeMap<u64, Duration>,
}

impl Clearances {
    /// Whether a change may go. If not, it is put into the next inquiry.
    pub fn clear(&mut self, ticket: &mut Ticket) -> bool {
        if let Some(inquiry) = ticket.inquiry {
            return inquiry <= self.succeeded;
        }
        let host = ticket.change.host;
        let within = |limit| self.absent.get(&host).is_some_and(|at| ticket.came < *at + limit);
        if within(Inquiry::ABSENCE_LASTS) {
            let is_asked = self.began.is_some() || self.waiting.iter().any(|it| it.host == host);
            if !within(RENEW_AFTER) && !is_asked {
                self.waiting.push(Change { host, range: 0..0 });
            }
            return true;
        }
        if self.waiting.len() < MOST_CHANGES {
            self.waiting.push(ticket.change.clone());
            ticket.inquiry = Some(self.begun + 1);
        }
        false
    }

    pub fn is_wanted(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Starts an inquiry, and returns its changes. There is one at a time.
    pub fn begin(&mut self, now: Duration) -> Vec<Change> {
        self.begun += 1;
        self.began = Some(now);
        mem::take(&mut self.waiting)
    }

    /// How long the present inquiry has taken.
    pub fn age(&self, now: Duration) -> Duration {
        self.began.map_or(Duration::ZERO, |began| now.saturating_sub(began))
    }

    pub fn succeed(&mut self, absent: impl Iterator<Item = u64>) {
        let Some(began) = self.began.take() else { return };
        self.succeeded = self.begun;
        self.absent.retain(|_, at| began < *at + Inquiry::ABSENCE_LASTS);
        self.absent.extend(absent.map(|host| (host, began)));
    }

    /// The next inquiry has to ask about these too.
    pub fn fail(&mut self, mut changes: Vec<Change>) {
        self.began = None;
        self.waiting.append(&mut changes);
    }

    /// The ledger's members have changed.
    pub fn forget_absences(&mut self) {
        self.absent.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn at(millis: u64) -> Duration {
        Duration::from_millis(100_000 + millis)
    }

    fn ticket(host: u64, millis: u64) -> Ticket {
        Ticket::new(Change { host, range: millis..millis + 512 }, at(millis))
    }

    #[test]
    fn a_change_waits_for_an_inquiry_that_names_it() {
        let mut all = Clearances::default();
        let [mut first, mut second, mut third] = [0, 1, 2].map(|millis| ticket(7, millis));
        assert!(!all.clear(&mut first) && !all.clear(&mut first));
        assert_eq!(all.begin(at(0)), [first.change.clone()]);
        assert!(!all.clear(&mut second));
        all.succeed([].into_iter());
        assert!(all.clear(&mut first) && !all.clear(&mut second));

        let lost = all.begin(at(1));
        all.fail(lost);
        assert!(!all.clear(&mut second) && !all.clear(&mut third));
        assert_eq!(all.begin(at(2)), [second.change.clone(), third.change.clone()]);
        all.succeed([].into_iter());
        assert!(all.clear(&mut second) && all.clear(&mut third) && !all.is_wanted());
    }

    #[test]
    fn a_host_that_no_other_gateway_has_needs_no_inquiry_for_a_second() {
        let mut all = Clearances::default();
        all.begin(at(0));
        all.succeed([7].into_iter());
        assert!(all.clear(&mut ticket(7, 399)) && !all.is_wanted());
        assert!(all.clear(&mut ticket(7, 999)) && all.is_wanted());
        assert!(!all.clear(&mut ticket(7, 1000)) && !all.clear(&mut ticket(8, 1)));
        all.forget_absences();
        assert!(!all.clear(&mut ticket(7, 1)));
    }
}
