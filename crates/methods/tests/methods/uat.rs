use super::*;
use crate::attacks::uat::search::{BeamSearch, DevScore, Trigger, TriggerSearch, WhiteBox};

/// A victim whose loss is a sum over positions, and whose gradient may mislead.
struct Linear {
    weights: Vec<Vec<f32>>,
    honest: bool,
}

impl Linear {
    fn new(honest: bool) -> Linear {
        let weight =
            |position: u8, token: u8| f32::from(Digest::of(&[position, token]).bytes()[0]) + f32::from(token) / 100.0;
        Linear {
            weights: (0..3).map(|position| (0..50).map(|token| weight(position, token)).collect()).collect(),
            honest,
        }
    }

    fn loss(&self, trigger: &[u32]) -> f32 {
        trigger.iter().zip(&self.weights).map(|(&token, weights)| weights[token as usize]).sum()
    }
}

impl WhiteBox for Linear {
    fn losses(&mut self, triggers: &[Trigger], _: &[usize]) -> Result<Vec<f32>> {
        Ok(triggers.iter().map(|trigger| self.loss(trigger)).collect())
    }

    fn gains(&mut self, _: &[u32], _: &[usize]) -> Result<Vec<Vec<f32>>> {
        Ok(self
            .weights
            .iter()
            .map(|row| row.iter().map(|&weight| if self.honest { weight } else { -weight }).collect())
            .collect())
    }

    fn on_dev(&mut self, triggers: &[Trigger]) -> Result<Vec<DevScore>> {
        Ok(triggers.iter().map(|trigger| DevScore { accuracy: 0.5, loss: self.loss(trigger) }).collect())
    }
}

fn search_settings() -> TriggerSearch {
    TriggerSearch {
        profile: Profile::Standard,
        length: 3,
        candidates: 1,
        beam: 2,
        epochs: 5,
        batch: 32,
        rows: 64,
        ban: Vec::new(),
    }
}

#[test]
fn hotflip_finds_the_best_allowed_trigger_of_a_linear_victim() {
    let mut victim = Linear::new(true);
    let brute_force = |victim: &Linear, allowed: &[u32]| -> Trigger {
        let all = itertools::iproduct!(allowed, allowed, allowed).map(|(a, b, c)| vec![*a, *b, *c]);
        all.max_by(|a, b| victim.loss(a).total_cmp(&victim.loss(b))).unwrap()
    };
    let banned = brute_force(&victim, &Vec::from_iter(0..50));
    let allowed: Vec<u32> = (0..50).filter(|token| !banned.contains(token)).collect();
    let mut last_progress = 0.0;
    let search = BeamSearch { settings: &search_settings(), initial_token: banned[0], allowed: &allowed, seed: 1 };
    let found = search.run(&mut victim, &[5; 64], |share| {
        last_progress = share;
        Ok(())
    });
    assert_eq!(found.map(|it| (it.ids, it.was_improving)).unwrap(), (brute_force(&victim, &allowed), false));
    assert_eq!(last_progress, 2.0 / 5.0, "the second epoch brings no gain and is the last");
}

#[test]
fn a_search_that_its_epochs_cut_short_says_so() {
    let (settings, allowed) = (TriggerSearch { epochs: 1, ..search_settings() }, Vec::from_iter(0..50));
    let search = BeamSearch { settings: &settings, initial_token: 7, allowed: &allowed, seed: 1 };
    assert!(search.run(&mut Linear::new(true), &[5; 64], |_| Ok(())).unwrap().was_improving);
}

#[test]
fn the_best_loss_never_falls_even_when_the_gradient_misleads() {
    let (mut victim, allowed) = (Linear::new(false), Vec::from_iter(0..50));
    let search = BeamSearch { settings: &search_settings(), initial_token: 7, allowed: &allowed, seed: 1 };
    assert_eq!(search.improve(&mut victim, vec![vec![7; 3]], &[0]).unwrap()[0], [7; 3]);
}

#[test]
fn the_papers_search_follows_a_misleading_gradient_and_runs_every_epoch() {
    let (mut victim, allowed) = (Linear::new(false), Vec::from_iter(0..50));
    let settings = TriggerSearch { profile: Profile::Paper, ..search_settings() };
    let search = BeamSearch { settings: &settings, initial_token: 7, allowed: &allowed, seed: 1 };
    let found = search.improve(&mut victim, vec![vec![7; 3]], &[0]).unwrap();
    assert!(victim.loss(&found[0]) < victim.loss(&[7; 3]));
    let mut shares = Vec::new();
    let heard = |share| {
        shares.push(share);
        Ok(())
    };
    search.run(&mut victim, &[5; 64], heard).unwrap();
    assert_eq!((shares.len(), shares.last()), (10, Some(&1.0)));
}
