//! AES-128 as FIPS 197 writes it, one step at a time, for the `pipeline` experiment.
//!
//! It is not constant-time, and protects nothing: the experiment needs the four steps apart, which no library offers.

pub type Block = [u8; 16];
pub type RoundKeys = [Block; ROUNDS + 1];

pub const ROUNDS: usize = 10;

/// FIPS 197, section 5.1.1: the inverse in GF(2^8), then an affine map.
const S_BOX: [u8; 256] = {
    let (mut table, mut value, mut inverse) = ([0x63; 256], 1_u8, 1_u8);
    // 3 generates the field's units, and 0xf6 is its inverse.
    loop {
        let rotations =
            inverse.rotate_left(1) ^ inverse.rotate_left(2) ^ inverse.rotate_left(3) ^ inverse.rotate_left(4);
        table[value as usize] = inverse ^ rotations ^ 0x63;
        (value, inverse) = (multiply(value, 3), multiply(inverse, 0xf6));
        if value == 1 {
            break table;
        }
    }
};

/// In the order in which a block meets them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    AddRoundKey,
    SubBytes,
    ShiftRows,
    MixColumns,
}

impl Step {
    pub const ALL: [Self; 4] = [Self::AddRoundKey, Self::SubBytes, Self::ShiftRows, Self::MixColumns];

    /// Does this step to blocks that are on their `lap`th trip through the four. Lap [`ROUNDS`] only adds the last key.
    pub fn apply(self, blocks: &mut [Block], keys: &RoundKeys, lap: usize) {
        let blocks = blocks.iter_mut();
        match self {
            Self::AddRoundKey => blocks.for_each(|block| *block = std::array::from_fn(|i| block[i] ^ keys[lap][i])),
            Self::SubBytes => blocks.for_each(|block| *block = block.map(|byte| S_BOX[usize::from(byte)])),
            Self::ShiftRows => blocks.for_each(|block| *block = std::array::from_fn(|i| block[(i + 4 * (i % 4)) % 16])),
            Self::MixColumns if lap + 1 == ROUNDS => {}
            Self::MixColumns => blocks.for_each(mix_columns),
        }
    }
}

pub fn encrypt(blocks: &mut [Block], keys: &RoundKeys) {
    for lap in 0..ROUNDS {
        Step::ALL.into_iter().for_each(|step| step.apply(blocks, keys, lap));
    }
    Step::AddRoundKey.apply(blocks, keys, ROUNDS);
}

/// FIPS 197, section 5.2.
pub fn expand(key: Block) -> RoundKeys {
    let (mut keys, mut constant) = ([key; ROUNDS + 1], 1);
    for round in 1..=ROUNDS {
        let before = keys[round - 1];
        let mut word = [13, 14, 15, 12].map(|i| S_BOX[usize::from(before[i])]);
        word[0] ^= constant;
        constant = double(constant);
        for (i, byte) in keys[round].iter_mut().enumerate() {
            word[i % 4] ^= before[i];
            *byte = word[i % 4];
        }
    }
    keys
}

fn mix_columns(block: &mut Block) {
    for column in block.as_chunks_mut::<4>().0 {
        let [a, b, c, d] = *column;
        let all = a ^ b ^ c ^ d;
        *column = [(a, b), (b, c), (c, d), (d, a)].map(|(this, next)| this ^ all ^ double(this ^ next));
    }
}

const fn double(value: u8) -> u8 {
    (value << 1) ^ ((value >> 7) * 0x1b)
}

const fn multiply(mut a: u8, mut b: u8) -> u8 {
    let mut product = 0;
    while b != 0 {
        product ^= a * (b & 1);
        (a, b) = (double(a), b >> 1);
    }
    product
}
