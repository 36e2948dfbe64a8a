//! Getting from one model to another.

use std::collections::BTreeSet;

use super::{Key, Model, Object, missing};
use crate::error::{Error, ErrorKind};

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Add(Object),
    /// Replaces the object that has the same key.
    Change(Object),
    /// Adds or replaces each of these, none of which needs another.
    Set(Vec<Object>),
    /// Removes an object, and all that needs it.
    Remove(Key),
}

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

    /// What is done to its object, in a word for the log.
    pub fn verb(&self) -> &'static str {
        match (&self.old, &self.new) {
            (None, _) => "added",
            (_, None) => "removed",
            (old, new) if old == new => "started again",
            _ => "changed",
        }
    }
}

impl Model {
    /// Checks a command, and says what it would do, in the order of keys.
    pub fn steps(&self, command: Command) -> Result<Vec<Step>, Error> {
        match command {
            Command::Add(object) => {
                let key = object.key();
                if self.objects.contains_key(&key) {
                    return Err(Error::new(ErrorKind::Exists, format!("{key} already exists")));
                }
                self.check(&object)?;
                Ok(vec![Step::new(key, None, Some(object))])
            }
            Command::Change(object) => {
                let key = object.key();
                let old = self.get(&key).ok_or_else(|| missing(&key))?;
                self.check(&object)?;
                if *old != object && !old.can_become(&object) {
                    return Err(Error::invalid(format!(
                        "{key} cannot be changed so while it runs; remove it and add it again"
                    )));
                }
                let step = Step::new(key, Some(old.clone()), Some(object));
                Ok(vec![Step { in_place: true, ..step }])
            }
            Command::Set(mut objects) => {
                objects.sort_by_key(Object::key);
                let each = objects.into_iter().map(|object| match self.get(&object.key()) {
                    Some(_) => self.steps(Command::Change(object)),
                    None => self.steps(Command::Add(object)),
                });
                Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
            }
            Command::Remove(key) => {
                self.get(&key).ok_or_else(|| missing(&key))?;
                let removal = |key: Key| Step::new(key.clone(), self.get(&key).cloned(), None);
                Ok(self.with_users([key]).into_iter().map(removal).collect())
            }
        }
    }

    /// Carries out steps that were checked.
    pub fn advance(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.set(&step.key, step.new.clone()));
    }

    pub fn revert(&mut self, steps: &[Step]) {
        steps.iter().for_each(|step| self.set(&step.key, step.old.clone()));
    }

    /// The steps that stop and start objects and all that needs them, in the order of keys.
    pub fn restart(&self, keys: Vec<Key>) -> Result<Vec<Step>, Error> {
        keys.iter().try_for_each(|key| self.get(key).map(drop).ok_or_else(|| missing(key)))?;
        let again =
            |key: Key| Step::new(key.clone(), self.get(&key).cloned(), self.get(&key).cloned());
        Ok(self.with_users(keys).into_iter().map(again).collect())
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
