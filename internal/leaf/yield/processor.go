package yield

import _ "unsafe" // for linkname

// Processor lets the goroutines that are queued behind this one run. Unlike
// runtime.Gosched it wakes no thread, and so costs next to nothing when there are
// none. Go has promised to keep this function (go.dev/issue/67401), and its loss
// would fail the link.
//
//go:linkname Processor runtime.goyield
func Processor()
