//! Getting from one model to another.

use std::collections::BTreeSet;

use super::{Error, Key, Model, Object};

/// What becomes of one object.
#[derive(Clone, Debug)]
pub struct Step {
    pub key: Key,
    pub old: Option<Object>,
    pub new: Option<Object>,
    /// It keeps running. Otherwise `old` stops and `new` starts.
    pub in_place: bool,
}

impl Step {
    pub fn new(key: Key, old: Option<Object>, new: Option<Object>) -> Self {
        Self { key, old, new, in_place: false }
    }
}

impl Model {
    /// This model, with the edits that turned the declaration `before` into `after`.
    ///
    /// What the edits do not touch stays as it is, with its generated identifiers and whatever was
    /// done to it at run time.
    pub fn edited(&self, before: &Self, after: &Self) -> Result<Self, Error> {
        let mut model = self.clone();
        let dropped = before.objects().map(Object::key).filter(|key| after.get(key).is_none());
        let (transports, others): (Vec<_>, _) =
            dropped.partition(|key| matches!(key, Key::Transport(_)));
        for key in self.with_users(others) {
            model.set(&key, None);
        }
        for object in after.objects().filter(|one| before.get(&one.key()) != Some(one)) {
            model.declare(object, before, after)?;
        }
        // Listeners that were added at run time may still use one.
        for key in transports {
            if model.users(&key).next().is_none() {
                model.set(&key, None);
            }
        }
        let mut checked = Self::default();
        model.objects().try_for_each(|object| checked.add(object.clone()))?;
        Ok(checked)
    }

    fn declare(&mut self, object: &Object, before: &Self, after: &Self) -> Result<(), Error> {
        for need in object.needs() {
            if let (None, Some(needed)) = (self.get(&need), after.get(&need)) {
                self.declare(needed, before, after)?;
            }
        }
        let (key, mut object) = (object.key(), object.clone());
        let is_new = before.get(&key).is_none();
        match (self.get(&key), &mut object) {
            (Some(Object::Disk(old)), Object::Disk(new)) if old.is_same_disk(new) => {
                new.uuid = new.uuid.or(old.uuid);
            }
            (Some(_), Object::Transport(new)) if is_new && new.settings.is_empty() => return Ok(()),
            (Some(Object::Namespace(old)), Object::Namespace(new)) if old.disk == new.disk => {}
            (Some(_), Object::Disk(_) | Object::Namespace(_)) if is_new => {
                return Err(Error::invalid(format!(
                    "{key} was made at run time, and is not the one that is now declared; remove \
                     it, or declare another name or nsid"
                )));
            }
            _ => {}
        }
        self.set(&key, Some(object));
        Ok(())
    }

    /// The steps that lead to `goal`, restarting `restart` on the way, in the order of keys.
    pub fn steps_to(&self, goal: &Self, restart: impl IntoIterator<Item = Key>) -> Vec<Step> {
        let keys: BTreeSet<_> = self.objects().chain(goal.objects()).map(Object::key).collect();
        let replaced = keys.iter().filter(|key| match (self.get(key), goal.get(key)) {
            (Some(old), Some(new)) => old != new && !old.can_become(new),
            _ => false,
        });
        let restarted = self.with_users(replaced.cloned().chain(restart));
        let step = |key: Key| {
            let (old, new) = (self.get(&key), goal.get(&key));
            let restarts = restarted.contains(&key);
            let in_place = old.is_some() && new.is_some() && !restarts;
            (old != new || restarts).then(|| Step {
                key,
                old: old.cloned(),
                new: new.cloned(),
                in_place,
            })
        };
        keys.into_iter().filter_map(step).collect()
    }
}
