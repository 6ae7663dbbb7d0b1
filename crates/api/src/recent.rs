//! A map that forgets its oldest entries.

use std::{
    borrow::Borrow,
    collections::{HashMap, VecDeque},
    hash::Hash,
    sync::Arc,
};

use parking_lot::Mutex;

/// What an entry costs beside its value.
const OVERHEAD: usize = 128;

/// Holds the latest values that fit its bytes.
pub struct Recent<K, T> {
    most_bytes: usize,
    held: Mutex<Held<K, T>>,
}

struct Held<K, T> {
    values: HashMap<K, Arc<[T]>>,
    /// Oldest first, with any that have been replaced.
    order: VecDeque<(K, Arc<[T]>)>,
    bytes: usize,
}

impl<K: Clone + Eq + Hash, T> Recent<K, T> {
    /// One that is empty.
    pub fn new(most_bytes: usize) -> Self {
        Self { most_bytes, held: Mutex::new(Held { values: HashMap::new(), order: VecDeque::new(), bytes: 0 }) }
    }

    /// The value of `key`, unless it is forgotten.
    pub fn get<Q: Eq + Hash + ?Sized>(&self, key: &Q) -> Option<Arc<[T]>>
    where
        K: Borrow<Q>,
    {
        self.held.lock().values.get(key).cloned()
    }

    /// Replaces any value that `key` has.
    pub fn put(&self, key: K, value: impl Into<Arc<[T]>>) {
        let (Held { values, order, bytes }, value) = (&mut *self.held.lock(), value.into());
        *bytes += size_of_val(&*value) + OVERHEAD;
        values.insert(key.clone(), value.clone());
        order.push_back((key, value));
        while let Some((key, oldest)) = order.pop_front_if(|_| *bytes > self.most_bytes) {
            *bytes -= size_of_val(&*oldest) + OVERHEAD;
            if values.get(&key).is_some_and(|value| Arc::ptr_eq(value, &oldest)) {
                values.remove(&key);
            }
        }
    }
}
