package shm

// stampBeforeUnlock stores a stamp with no fence, which the caller's next Unlock
// supplies. It also fetches a later slot for writing, or else each stamp would
// wait for its slot to leave the cache of the peer, which read it last.
//
//go:noescape
func stampBeforeUnlock(s *slot, stamp uint64, later *slot)
