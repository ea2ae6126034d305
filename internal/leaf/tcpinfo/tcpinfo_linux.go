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
			return In(earlier), true
		}
		earlier = info
	}
}

// In needs the fields of Linux 4.19. It takes out the FINs, which the kernel counts as
// bytes. A socket that is finished does not say whether it got one, so a reset may cost a byte.
func In(info *unix.TCPInfo) Traffic {
	unsent, arrived := uint64(info.Notsent_bytes), info.Bytes_received
	open, onlyPeerFinished := info.State == unix.BPF_TCP_ESTABLISHED, info.State == unix.BPF_TCP_CLOSE_WAIT
	onlyWeFinished := info.State == unix.BPF_TCP_FIN_WAIT1 || info.State == unix.BPF_TCP_FIN_WAIT2
	if unsent > 0 && !open && !onlyPeerFinished {
		unsent--
	}
	if arrived > 0 && !open && !onlyWeFinished {
		arrived--
	}
	return Traffic{info.Bytes_sent - min(info.Bytes_retrans, info.Bytes_sent) + unsent, arrived}
}
