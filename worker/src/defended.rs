//! A prefix behind its defence: texts in, probabilities out.

use crate::crops;
use crate::fronts::{Fronts, Inputs};
use crate::jobs::victim::Victim;
use crate::program::Supervisor;
use anyhow::Result;
use itertools::Itertools;
use prefixlab_core::rows::Scored;
use prefixlab_engine::{Progress, manifold::Manifold, prefix::Prefix, robust::RobustPrefix};
use prefixlab_methods::defences::Vocabulary;
use prefixlab_models::Encoded;
use prefixlab_sweep::guard::{Back, Control, Guard};
use prefixlab_sweep::job::{MANIFOLD, STEP_SIZE};

pub struct Defended<'a> {
    pub victim: &'a Victim<'a>,
    pub guard: &'a Guard,
    pub vocabulary: &'a Vocabulary,
    fronts: Fronts<'a>,
    /// `None` also where its step size is 0.
    pub robust: Option<RobustPrefix<'a>>,
}

impl<'a> Defended<'a> {
    pub fn new(
        victim: &'a Victim,
        guard: &'a Guard,
        vocabulary: &'a Vocabulary,
        inputs: Inputs,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Self> {
        let mut robust = None;
        if let Back::Tuned { tuning, lr, control } = guard.back {
            let lr = lr.map_or_else(|| anyhow::Ok(serde_json::from_slice(&inputs(STEP_SIZE)?)?), Ok)?;
            let mut manifold = Manifold::parse(&inputs(MANIFOLD)?, &victim.loaded.model, victim.loaded.weights())?;
            if let Some(Control::RandomSubspace(seed)) = control {
                manifold = manifold.randomised(seed);
            }
            robust = (lr > 0.0).then(|| RobustPrefix::new(&victim.classifier, &victim.prefix, &manifold, tuning, lr));
            if let (Some(robust), Some(Control::RandomOffset(seed))) = (&mut robust, control) {
                robust.noise_seed = Some(seed);
            }
        }
        Ok(Defended {
            victim,
            guard,
            vocabulary,
            fronts: Fronts::start(&guard.fronts, vocabulary, inputs, supervisor)?,
            robust,
        })
    }

    /// The rows as they stand, attacked or not, as the model gets them. A trigger is tokens, which no front end sees.
    pub fn encode(&self, rows: &[Scored]) -> Result<Vec<Encoded>> {
        let texts = self
            .fronts
            .apply(rows.iter().map(|row| [&[row.text().into()], &row.example.others[..]].concat()).collect())?;
        rows.iter().zip(texts).map(|(row, texts)| self.victim.encode_as(row, &texts[0], &texts[1..])).collect()
    }

    pub fn encode_texts(&self, rows: Vec<Vec<String>>) -> Result<Vec<Encoded>> {
        self.fronts.apply(rows)?.iter().map(|texts| self.victim.encoder.encode(&texts[0], &texts[1..], &[])).collect()
    }

    /// The inputs that are tuned together, by their places: in order of length, or each alone if nothing is tuned.
    pub fn batches(&self, inputs: &[Encoded]) -> Vec<Vec<usize>> {
        let mut order = (0..inputs.len()).sorted_by_key(|&place| inputs[place].ids.len()).collect_vec();
        if let Back::Tuned { control: Some(Control::Shuffled(seed)), .. } = self.guard.back {
            rand::seq::SliceRandom::shuffle(
                &mut order[..],
                &mut prefixlab_core::random::stream(seed, "shuffled batches", &[]),
            );
        }
        match self.guard.tuning() {
            Some(tuning) => tuning.batches(order.len()).into_iter().map(|places| order[places].into()).collect(),
            None => order.into_iter().map(|place| vec![place]).collect(),
        }
    }

    /// The probabilities of the inputs in `batches`, in that order.
    pub fn classify(&self, inputs: &[Encoded], batches: &[Vec<usize>], progress: Progress) -> Result<Vec<Vec<f32>>> {
        match &self.robust {
            Some(robust) => {
                let batches = batches.iter().map(|batch| batch.iter().map(|&place| &inputs[place].ids[..]).collect());
                robust.classify(&batches.collect_vec(), None, progress)
            }
            None => self.each_alone(
                &self.victim.prefix,
                &batches.iter().flatten().map(|&place| inputs[place].clone()).collect_vec(),
                progress,
            ),
        }
    }

    /// With no tuning, under any prefix.
    pub fn each_alone(&self, prefix: &Prefix, inputs: &[Encoded], progress: Progress) -> Result<Vec<Vec<f32>>> {
        let Back::Crops(crops) = &self.guard.back else {
            return self.victim.classifier.probabilities(prefix, inputs, progress);
        };
        let views =
            inputs.iter().map(|input| crops::views(input, crops, &self.victim.loaded.tokenizer, self.vocabulary));
        let views: Vec<_> = views.try_collect()?;
        Ok(crops::means(&views, self.victim.classifier.probabilities(prefix, &views.concat(), progress)?))
    }
}
