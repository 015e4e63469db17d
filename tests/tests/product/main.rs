//! The product as a user meets it, through the real command.

mod refusals;
mod reuse;
mod sweeps;

/// Every kind of job, in a few seconds.
const EVERYTHING: &str = "
    [prefixes.standard]
    lr = 0.1
    max_steps = 200
    [prefixes.adversarial]
    lr = 0.1
    max_steps = 100
    pgd_steps = 2
    radius = 0.2
    [attacks.textbugger]
    [attacks.uat]
    epochs = 1
    rows = 16
    [defences.robust]
    method = 'robust-prefix'
    lr = 0.05
    batch = 32
    [defences.chosen]
    method = 'robust-prefix'
    grid = [0.02, 0.5]
";

const QUICK: &str = "[prefixes.standard]\nlr = 0.1\nmax_steps = 100\n";
