//! Fits conversations into a budget of characters. The longest lose their middles, and the short stay whole.

/// A role, and its text.
pub(super) type Said = (String, String);

/// What a message costs beside its text.
const OVERHEAD: usize = 16;
/// Room for a notice of what is left out.
const NOTICE: usize = 40;
/// The least room in which a message says anything.
const ROOM: usize = 80;
/// The least for a conversation: its two ends, and a notice between.
pub(super) const LEAST: usize = 3 * ROOM;

pub(super) fn size(messages: &[Said]) -> usize {
    messages.iter().map(cost).sum()
}

/// Says of each list whether it was shortened.
pub(super) fn to_fit(lists: &mut [Vec<Said>], budget: usize) -> Vec<bool> {
    let share = fair_share(lists.iter().map(|list| size(list)).collect(), budget).max(LEAST);
    let fit = |list: &mut Vec<Said>| {
        let is_long = size(list) > share;
        if is_long && list.len() > share / ROOM {
            let kept = share / ROOM - 1;
            let middle = kept / 2..list.len() - kept.div_ceil(2);
            let notice = ("notice".into(), format!("{} messages left out", middle.len()));
            list.splice(middle, [notice]);
        }
        let each = fair_share(list.iter().map(cost).collect(), share);
        list.iter_mut()
            .filter(|said| cost(said) > each)
            .for_each(|(_, text)| *text = ends(text, each - OVERHEAD - NOTICE));
        is_long
    };
    lists.iter_mut().map(fit).collect()
}

fn cost((_, text): &Said) -> usize {
    OVERHEAD + text.chars().count()
}

/// The largest limit on each of `sizes` under which they add up to no more than `budget`.
fn fair_share(mut sizes: Vec<usize>, mut budget: usize) -> usize {
    sizes.sort_unstable();
    for (size, sharers) in sizes.iter().zip((1..=sizes.len()).rev()) {
        if *size > budget / sharers {
            return budget / sharers;
        }
        budget -= size;
    }
    usize::MAX
}

fn ends(text: &str, kept: usize) -> String {
    let left_out = text.chars().count() - kept;
    let (head, tail): (String, String) =
        (text.chars().take(kept / 2).collect(), text.chars().skip(kept / 2 + left_out).collect());
    format!("{head}… {left_out} characters left out …{tail}")
}
