//! One ring for each GPU of the process, so that each GPU is a rank of its own.

use crate::announce::Outlet;
use laggard_ring::{Gap, Lane, MAX_LANES};
use std::error::Error;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

pub struct Lanes([OnceLock<Outlet>; MAX_LANES]);

impl Lanes {
    pub const fn new() -> Self {
        Lanes([const { OnceLock::new() }; MAX_LANES])
    }

    /// The lane of this thread's GPU, opened if it is new. `None` if all are taken.
    ///
    /// Where the driver does not name the GPU, each member of a communicator has another: the
    /// process has `siblings` members of this one already. One thread calls this at a time.
    pub fn find(&self, siblings: usize) -> Result<Option<u8>, Box<dyn Error>> {
        let gpu = current_gpu();
        let known = match gpu {
            Some(_) => self.all().find(|outlet| outlet.lane.gpu == gpu),
            None => self.all().nth(siblings),
        };
        if let Some(outlet) = known {
            return Ok(Some(outlet.lane.number));
        }
        let Some((number, free)) = (0..).zip(&self.0).find(|(_, it)| it.get().is_none()) else {
            return Ok(None);
        };
        let _ = free.set(Outlet::open(Lane { number, gpu })?);
        Ok(Some(number))
    }

    #[inline]
    pub fn get(&self, lane: u8) -> Option<&Outlet> {
        self.0.get(usize::from(lane))?.get()
    }

    pub fn all(&self) -> impl Iterator<Item = &Outlet> {
        self.0.iter().map_while(OnceLock::get)
    }

    #[inline]
    pub fn count_gap(&self, lane: u8, gap: Gap) {
        self.get(lane).inspect(|outlet| outlet.ring.count_gap(gap));
    }
}

/// The UUID of the GPU that NCCL has made current on this thread. It never loads the driver.
fn current_gpu() -> Option<u128> {
    type GetDevice = unsafe extern "C" fn(*mut c_int) -> c_int;
    type GetUuid = unsafe extern "C" fn(*mut [u8; 16], c_int) -> c_int;
    // SAFETY: these are the two functions' types in `cuda.h`, and null becomes `None`. Each writes
    // only its first argument. The job keeps the library loaded.
    unsafe {
        let driver = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        if driver.is_null() {
            return None;
        }
        let get_device = libc::dlsym(driver, c"cuCtxGetDevice".as_ptr());
        let get_uuid = libc::dlsym(driver, c"cuDeviceGetUuid".as_ptr());
        libc::dlclose(driver);
        let get_device = std::mem::transmute::<*mut c_void, Option<GetDevice>>(get_device)?;
        let get_uuid = std::mem::transmute::<*mut c_void, Option<GetUuid>>(get_uuid)?;
        let (mut device, mut uuid) = (0, [0; 16]);
        (get_device(&mut device) == 0 && get_uuid(&mut uuid, device) == 0)
            .then(|| u128::from_be_bytes(uuid))
    }
}
