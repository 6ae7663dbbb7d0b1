//! Figures over values of which there may be none.

/// The mean of `values`, if there are any.
pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

/// The sample standard deviation of `values`, if there are two.
pub fn deviation(values: impl Iterator<Item = f64> + Clone) -> Option<f64> {
    let (centre, count) = (mean(values.clone())?, values.clone().count());
    (count > 1).then(|| (values.map(|value| (value - centre).powi(2)).sum::<f64>() / (count - 1) as f64).sqrt())
}

/// The KL divergence from the sampler to the learner, from each sampled token's log-ratio of the second to the first.
/// It is unbiased like the plain mean, but never negative and far less noisy. NaN if there are none.
pub fn divergence(log_ratios: impl IntoIterator<Item = f64>) -> f64 {
    mean(log_ratios.into_iter().map(|gap| gap.exp_m1() - gap)).unwrap_or(f64::NAN)
}
