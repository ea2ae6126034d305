package ibv

// A RegisteringPD is a [PD] that can register memory which the program already has.
type RegisteringPD interface {
	// RegisterMR registers memory in place, at any alignment. A Go slice is kept
	// alive and still. Other memory, such as a mapped file, must stay mapped until
	// the region is deregistered. The region's Close leaves the memory to the caller.
	//
	// Read-only memory serves for sends and for AccessRemoteRead. With
	// AccessLocalWrite its error matches EFAULT. A device that cannot receive into
	// a program's own memory returns errors.ErrUnsupported for that right.
	RegisterMR(memory []byte, access Access) (MR, error)
}
