//! The calls on a pool, and what each does to the model.

use fastrand::Rng;

use super::disk::SECTOR;
use super::model::{History, Model, Object, Stamp};
use crate::control;
use crate::error::Error;
use crate::options::VolumeOptions;
use crate::pool::Pool;

const MOST_OBJECTS: usize = 7;

#[derive(Clone, Debug)]
pub(super) enum Call {
    Create { name: String, object: Object },
    Snapshot(Vec<Shot>),
    Clone { snapshot: String, name: String },
    Rollback { volume: String, snapshot: String },
    Delete(String),
    Resize { volume: String, sectors: usize },
    Rename { old: String, new: String },
    Grow,
}

#[derive(Clone, Debug)]
pub(super) struct Shot {
    volume: String,
    pub(super) name: String,
    /// For each sector, the last change that had completed when the call began.
    completed: Vec<usize>,
}

impl Call {
    pub(super) fn choose(
        pool: &Pool,
        model: &Model,
        name: String,
        most_sectors: usize,
        random: &mut Rng,
    ) -> Option<Self> {
        let names = |is_snapshot| {
            model.iter().filter(move |(_, it)| it.is_snapshot == is_snapshot).map(|it| it.0.clone())
        };
        let volume = random.choice(names(false).collect::<Vec<_>>());
        let snapshot = random.choice(names(true).collect::<Vec<_>>());
        let any = random.choice(model.keys()).cloned();
        Some(match random.u8(..32) {
            choice if choice < 2 || model.is_empty() => {
                let block_sectors = if random.u8(..4) == 0 { 8 } else { 1 };
                let sectors = vec![
                    History::of(0);
                    random.usize(1..=most_sectors).next_multiple_of(block_sectors)
                ];
                let object = Object {
                    is_snapshot: false,
                    reserved: random.u8(..4) == 0,
                    block_sectors,
                    sectors,
                };
                Self::Create { name, object }
            }
            _ if model.len() >= MOST_OBJECTS => Self::Delete(any?),
            2..12 => {
                let chosen =
                    names(false).filter(|it| Some(it) == volume.as_ref() || random.u8(..3) == 0);
                let shot = |volume: String| Shot {
                    name: format!("{name}-{volume}"),
                    completed: model[&volume]
                        .sectors
                        .iter()
                        .map(|history| history.completed)
                        .collect(),
                    volume,
                };
                Self::Snapshot(
                    Some(chosen.map(shot).collect::<Vec<_>>()).filter(|it| !it.is_empty())?,
                )
            }
            12..17 => Self::Clone { snapshot: snapshot?, name },
            17..20 => {
                let origin = pool.find(snapshot.as_ref()?).unwrap().origin?;
                Self::Rollback { volume: pool.volume(origin).ok()?.name, snapshot: snapshot? }
            }
            20..27 => Self::Delete(snapshot?),
            27..29 => Self::Delete(any?),
            29 => {
                let Object { sectors, block_sectors, .. } = &model[volume.as_ref()?];
                let sectors = random
                    .usize(..=most_sectors)
                    .max(sectors.len())
                    .next_multiple_of(*block_sectors);
                Self::Resize { volume: volume?, sectors }
            }
            30 => Self::Rename { old: any?, new: name },
            _ => Self::Grow,
        })
    }

    /// The volume that hosts must keep away from meanwhile.
    pub(super) fn closes(&self) -> Option<&str> {
        match self {
            Self::Rollback { volume, .. }
            | Self::Delete(volume)
            | Self::Rename { old: volume, .. } => Some(volume),
            _ => None,
        }
    }

    pub(super) async fn make(self, pool: Pool) -> Result<(), Error> {
        let shared = pool.shared();
        let uuid = |name: &str| pool.find(name).unwrap().uuid;
        let bytes = |sectors: usize| (sectors * SECTOR) as u64;
        match &self {
            Self::Create { name, object } => {
                let mut options = VolumeOptions::new(bytes(object.sectors.len()));
                options.block_bytes = bytes(object.block_sectors).try_into().unwrap();
                options.reserved = object.reserved;
                control::create_volume(shared, name, &options).await.map(drop)
            }
            Self::Snapshot(shots) => {
                let of: Vec<_> =
                    shots.iter().map(|shot| (uuid(&shot.volume), &*shot.name)).collect();
                control::snapshot(shared, &of).await.map(drop)
            }
            Self::Clone { snapshot, name } => {
                control::clone_snapshot(shared, uuid(snapshot), name).await.map(drop)
            }
            Self::Rollback { volume, snapshot } => {
                control::rollback(shared, uuid(volume), uuid(snapshot)).await.map(drop)
            }
            Self::Delete(name) => control::delete(shared, uuid(name)).await,
            Self::Resize { volume, sectors } => {
                control::resize(shared, uuid(volume), bytes(*sectors)).await.map(drop)
            }
            Self::Rename { old, new } => {
                control::rename_volume(shared, uuid(old), new).await.map(drop)
            }
            Self::Grow => control::grow(shared).await,
        }
    }

    pub(super) fn apply(&self, model: &mut Model) {
        match self {
            Self::Create { name, object } => _ = model.insert(name.clone(), object.clone()),
            Self::Snapshot(shots) => {
                for shot in shots {
                    let mut object = Object {
                        is_snapshot: true,
                        reserved: false,
                        ..model[&shot.volume].clone()
                    };
                    for (history, &completed) in object.sectors.iter_mut().zip(&shot.completed) {
                        history.completed = completed;
                        history.flushed = completed;
                    }
                    model.insert(shot.name.clone(), object);
                }
            }
            Self::Clone { snapshot, name } => {
                model
                    .insert(name.clone(), Object { is_snapshot: false, ..model[snapshot].clone() });
            }
            Self::Rollback { volume, snapshot } => {
                model.get_mut(volume).unwrap().sectors = model[snapshot].sectors.clone();
            }
            Self::Delete(name) => _ = model.remove(name),
            Self::Resize { volume, sectors } => {
                model.get_mut(volume).unwrap().sectors.resize(*sectors, History::of(0))
            }
            Self::Rename { old, new } => {
                let object = model.remove(old).unwrap();
                model.insert(new.clone(), object);
            }
            Self::Grow => {}
        }
    }
}

/// Checks that snapshots with these contents are of one instant, and has the model hold just those.
pub(super) fn fix_snapshots(
    model: &mut Model,
    found: &[(&str, Vec<Stamp>)],
    succeeded: &[Stamp],
) -> Result<(), String> {
    let latest = found.iter().flat_map(|(_, values)| values).copied().max().unwrap_or(0);
    for (name, values) in found {
        let object = model.get_mut(*name).unwrap();
        for (sector, (history, &value)) in object.sectors.iter().zip(values).enumerate() {
            let is_of_instant = history.find(history.completed, value).is_some_and(|held| {
                history.changes[held + 1..]
                    .iter()
                    .all(|change| succeeded[change.0 as usize] > latest)
            });
            if !is_of_instant {
                return Err(format!(
                    "sector {sector} of {name} holds {value} beside {latest}, after {history:?}"
                ));
            }
        }
        object.set(values);
    }
    Ok(())
}
