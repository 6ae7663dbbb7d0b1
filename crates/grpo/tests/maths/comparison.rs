//! The sampler's start-up check must refuse a backend that is wrong in a way that still gives plausible tokens.

use half::bf16;
use troupe_engine::{AdapterId, Backend, Batch, Choice, Draw, EngineError, Span, compare};
use troupe_torch::{TorchBackend, Transformer};

use crate::support::*;

struct Faulty(TorchBackend, &'static str);

impl Backend for Faulty {
    fn blocks(&self) -> usize {
        self.0.blocks()
    }

    fn vocab(&self) -> usize {
        self.0.vocab()
    }

    fn load_adapter(&mut self, id: AdapterId, values: &[bf16]) -> Result<(), EngineError> {
        let scale = bf16::from_f32(if self.1 == "a weak adapter" { 0.8 } else { 1.0 });
        self.0.load_adapter(id, &values.iter().map(|value| value * scale).collect::<Vec<_>>())
    }

    fn unload_adapter(&mut self, id: AdapterId) {
        self.0.unload_adapter(id);
    }

    fn forward(&mut self, batch: &Batch) -> Result<(), EngineError> {
        let mut batch = batch.clone();
        if self.1 == "one adapter for all" {
            batch.spans.iter_mut().for_each(|Span { adapter, .. }| *adapter = 0);
        }
        self.0.forward(&batch)
    }

    fn draw(&mut self, vocab: usize, choices: &[Choice]) -> Result<Vec<Option<Draw>>, EngineError> {
        let mut choices = choices.to_vec();
        for Choice { sampling, uniform, mask, .. } in &mut choices {
            match self.1 {
                "no mask" => *mask = None,
                "no top-p" => sampling.top_p = sampling.top_p.max(0.99),
                "a wider top-k" => sampling.top_k *= 3,
                "a higher temperature" => sampling.temperature *= 1.25,
                "a skewed uniform" => *uniform *= *uniform,
                _ => {}
            }
        }
        self.0.draw(vocab, &choices)
    }
}

#[test]
fn a_sampler_with_any_of_these_faults_is_refused() {
    let model = Model::new();
    let backend = || {
        TorchBackend::new(Transformer::load(&model.checkpoint, device()).unwrap(), model.layout.clone(), 1 << 20)
            .unwrap()
    };
    let check = |fault| compare((&mut Faulty(backend(), fault), &mut backend()), &model.layout);
    assert!(check("none").unwrap() < 1e-4);
    for fault in [
        "a weak adapter",
        "one adapter for all",
        "no mask",
        "no top-p",
        "a wider top-k",
        "a higher temperature",
        "a skewed uniform",
    ] {
        assert!(check(fault).is_err(), "{fault}");
    }
}
