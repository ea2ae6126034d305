package tcpinfo

import "golang.org/x/sys/unix"

// Read reports false if the kernel cannot say.
func Read(fd int) (Traffic, bool) {
	// Linux reads the state before it locks the socket, so a FIN can come in between.
	// The counts go with the state only if a later call still finds that.
	var earlier *unix.TCPInfo
	for {
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return Traffic{}, false
		}
		if earlier != nil && earlier.State == info.State {
			return In(earlier)
		}
		earlier = info
	}
}

// In takes out the FINs, which the kernel counts as bytes. A socket that is finished does
// not say whether it got one, so a reset may cost a byte. It reports false for the
// zeros that gVisor, or a Linux before 4.19, leaves in place of the counts.
func In(info *unix.TCPInfo) (Traffic, bool) {
	if info.Segs_in == 0 && info.Segs_out == 0 || info.Data_segs_out > 0 && info.Bytes_sent == 0 {
		return Traffic{}, false
	}
	unsent, arrived := uint64(info.Notsent_bytes), info.Bytes_received
	open, onlyPeerFinished := info.State == unix.BPF_TCP_ESTABLISHED, info.State == unix.BPF_TCP_CLOSE_WAIT
	onlyWeFinished := info.State == unix.BPF_TCP_FIN_WAIT1 || info.State == unix.BPF_TCP_FIN_WAIT2
	if unsent > 0 && !open && !onlyPeerFinished {
		unsent--
	}
	if arrived > 0 && !open && !onlyWeFinished {
		arrived--
	}
	return Traffic{info.Bytes_sent - min(info.Bytes_retrans, info.Bytes_sent) + unsent, arrived}, true
}
