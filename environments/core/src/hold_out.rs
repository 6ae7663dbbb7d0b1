//! The seeded split of a user's distinct items.

use crate::Fingerprint;

/// Training and held-out items, in an order that depends only on `salt` and on each one's `key`.
///
/// Two or more items leave neither split empty, unless `fraction` is 0.
pub fn hold_out<T>(mut items: Vec<T>, fraction: f64, salt: &str, key: impl Fn(&T) -> String) -> [Vec<T>; 2] {
    items.sort_by_cached_key(|item| *Fingerprint::default().add(salt).add(&key(item)).finish().as_bytes());
    let share = (items.len() as f64 * fraction).round() as usize;
    let held_out = share.max(usize::from(fraction > 0.0)).min(items.len().saturating_sub(1));
    let eval = items.split_off(items.len() - held_out);
    [items, eval]
}
