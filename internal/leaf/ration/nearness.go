package ration

import "time"

// A share alone does not keep rnet out of the way of a program that wants nearly all of a
// limit. So rnet takes no more once the process has used all but two shares of it, and
// gives back what it has from all but one. The gap keeps it from doing both in turn.

// crowdedTime is how long one sight of a high descriptor stands for the process.
const crowdedTime = time.Second

// NoteDescriptor takes the number of a new descriptor, below which Linux has none free.
// It returns how many rnet should give back.
func NoteDescriptor(fd int) (owed int64) {
	limit, open := descriptorLimit(), int64(fd)+1
	if open > limit-2*(limit/parts) {
		NoteNoDescriptor()
	}
	return max(open-(limit-limit/parts), 0)
}

// NoteNoDescriptor follows a call that has failed for want of one.
func NoteNoDescriptor() { Descriptors.Spare(crowdedTime) }

// AddressSpaceLimited reports whether the process can run out of it.
func AddressSpaceLimited() bool { return addressLimit() != unlimited }

// AddressSpaceFits reports whether the process can spare size more bytes of it.
func AddressSpaceFits(size int64) bool {
	limit := addressLimit()
	return limit == unlimited || mapped()+size <= limit-2*(limit/parts)
}

// AddressSpaceOwed reports whether rnet should give some back.
func AddressSpaceOwed() bool {
	limit := addressLimit()
	return limit != unlimited && (AddressSpace.Over() || mapped() > limit-limit/parts)
}
