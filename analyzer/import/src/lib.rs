//! Reads recordings and replays them through the detector.
