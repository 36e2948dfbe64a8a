//! Moving a rig's work to a new target, as an upgrade does.

use std::sync::Arc;
use std::{mem, thread};

use longbus_target::handover::Parcel;
use longbus_target::{Error, PollGroup, Target};

use super::{NQN, Rig, TIMEOUT, serve};

impl Rig {
    /// Replaces the target with one that serves the same disk, and takes over its connections.
    #[track_caller]
    pub fn hand_over(&mut self) {
        self.hand_over_with(|_| {}, |_| {}).unwrap();
    }

    /// As [`hand_over`](Self::hand_over), but the new target can be set up further, and the parcel
    /// changed on its way. After an error the old target goes on.
    pub fn hand_over_with(
        &mut self,
        set_up: impl FnOnce(&Target),
        meddle: impl FnOnce(&mut Parcel) + Send,
    ) -> Result<(), Error> {
        let (new, mut groups) = serve(&self.options, &self.disk, self.groups.len());
        let (old, mut new) = (self.target.clone(), Arc::new(new));
        let ports = self.without_hosts(&mut groups, || {
            new.pause(TIMEOUT)?;
            old.save_ports(TIMEOUT)
        })?;
        new.restore_ports(ports)?;
        self.fabric.listen_again(&new, &self.address);
        new.add_listener(NQN, &self.address)?;
        set_up(&new);
        let outcome = self.without_hosts(&mut groups, || {
            old.pause(TIMEOUT)?;
            let mut parcel = old.save(TIMEOUT)?;
            old.release(TIMEOUT)?;
            meddle(&mut parcel);
            let outcome = new.restore(parcel);
            let (winner, loser) = if outcome.is_ok() { (&new, &old) } else { (&old, &new) };
            loser.shutdown()?;
            Ok::<_, Error>((winner.clone(), outcome))
        });
        let (winner, outcome) = outcome?;
        winner.resume();
        if outcome.is_ok() {
            mem::swap(&mut self.target, &mut new);
            self.groups = groups;
        }
        outcome
    }

    /// Polls the groups of both targets until a control call returns. Hosts stand still.
    fn without_hosts<T: Send>(
        &mut self,
        new: &mut [PollGroup],
        call: impl FnOnce() -> T + Send,
    ) -> T {
        thread::scope(|scope| {
            let call = scope.spawn(call);
            while !call.is_finished() {
                for group in self.groups.iter_mut().chain(&mut *new) {
                    group.poll(self.now);
                }
                if self.nudge_disk && self.disk.stalled() > 0 {
                    self.disk.release(self.rng.usize(..self.disk.stalled()));
                }
                thread::yield_now();
            }
            call.join().unwrap()
        })
    }
}
