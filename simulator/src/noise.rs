//! Random numbers that are cheap enough for billions of samples, and the same for the same seed.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

pub struct Noise(Xoshiro256PlusPlus);

impl Noise {
    /// One of a seed's many independent streams.
    pub fn new(seed: u64, stream: u64) -> Self {
        Noise(Xoshiro256PlusPlus::seed_from_u64(
            seed.rotate_left(29) ^ stream.wrapping_mul(0xd134_2543_de82_ef95),
        ))
    }

    pub fn unit(&mut self) -> f64 {
        self.0.random()
    }

    pub fn between(&mut self, least: f64, most: f64) -> f64 {
        least + (most - least) * self.unit()
    }

    pub fn log_between(&mut self, least: f64, most: f64) -> f64 {
        least * (most / least).powf(self.unit())
    }

    pub fn below(&mut self, count: usize) -> usize {
        self.0.random_range(0..count)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A factor near 1, with standard deviation `spread`.
    pub fn around_one(&mut self, spread: f64) -> f64 {
        (1.0 + spread * self.0.sample::<f64, _>(StandardNormal)).max(0.2)
    }

    /// A factor with median 1, whose logarithm has standard deviation `spread`.
    pub fn log_normal(&mut self, spread: f64) -> f64 {
        (spread * self.0.sample::<f64, _>(StandardNormal)).exp()
    }

    /// True with this chance.
    pub fn happens(&mut self, chance: f64) -> bool {
        self.unit() < chance
    }

    /// Four numbers from -1 to 1 for the price of one.
    pub fn four(&mut self) -> [f32; 4] {
        let bits: u64 = self.0.random();
        [0, 16, 32, 48].map(|shift| f32::from((bits >> shift) as i16) / 32768.0)
    }
}

/// A number from 0 to 1 that depends on its arguments alone.
pub fn chance(seed: u64, stream: u64) -> f64 {
    Noise::new(seed, stream).unit()
}
