package replica

import "golang.org/x/sys/unix"

// Now returns CLOCK_BOOTTIME in nanoseconds. The sidecar reads the same clock. Go's own monotonic
// clock stops while the host sleeps, which would stretch a lease.
func Now() int64 {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_BOOTTIME, &now); err != nil {
		panic(err)
	}
	return now.Nano()
}
