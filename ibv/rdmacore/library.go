//go:build linux && (amd64 || arm64) && !nordma

package rdmacore

import (
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"

	"github.com/rsock-go/rnet/ibv/internal/limit"
	"github.com/rsock-go/rnet/internal/leaf/pollfile"
)

// A function is an entry point of a C library. A Go pointer among its arguments
// must be converted within the call expression, which keeps it alive and still.
type function struct {
	name string
	addr uintptr
}

func (f *function) failure(errno syscall.Errno) error {
	// EACCES from these is about a file's mode or a low port.
	checksAccess := f == &lib.openDevice || f == &lib.createEventChannel || f == &lib.getDeviceList || f == &lib.bindAddr
	if errno == syscall.EACCES && checksAccess {
		return os.NewSyscallError(f.name, errno)
	}
	return commandError(f.name, errno)
}

// commandError explains the failure of a call that may have reached the kernel.
func commandError(name string, errno syscall.Errno) error {
	err := os.NewSyscallError(name, errno)
	if errno == syscall.EACCES {
		return fmt.Errorf("%w (%w)", err, errCredentials)
	}
	return limit.ExplainDescriptors(err)
}

// lib is filled once, by load.
var lib struct {
	errnoLocation, forkInit, isForkInitialized                  function
	getDeviceList, freeDeviceList, openDevice, closeDevice      function
	getDeviceGUID, getDeviceIndex                               function
	queryDevice, queryPort, queryGID, queryPKey                 function
	getAsyncEvent, ackAsyncEvent                                function
	allocPD, deallocPD, regMR, regMRIOVA2, deregMR              function
	createCompChannel, destroyCompChannel                       function
	createCQ, resizeCQ, destroyCQ, getCQEvent, ackCQEvents      function
	createSRQ, modifySRQ, destroySRQ                            function
	createQP, modifyQP, queryQP, destroyQP                      function
	createEventChannel, destroyEventChannel, getEvent, ackEvent function
	createID, destroyID, setOption, bindAddr, listen            function
	resolveAddr, resolveRoute, initQPAttr                       function
	connect, establish, accept, reject, notify, disconnect      function
	queryECE, setECE, getRemoteECE, setLocalECE                 function
}

var loading struct {
	sync.Mutex
	done bool
	err  error
}

// load tries again only after a lack of descriptors, which may pass.
func load() error {
	loading.Lock()
	defer loading.Unlock()
	if !loading.done {
		loading.err = openLibraries()
		loading.done = !limit.Named(loading.err)
	}
	return loading.err
}

func openLibraries() error {
	// A static glibc would load the host's shared one beside itself, and crash unless they are of one version.
	if _, err := purego.Dlsym(purego.RTLD_DEFAULT, "__errno_location"); err != nil {
		return unavailable("the program is linked statically, and so cannot load libibverbs")
	}
	verbs, err := openLibrary("libibverbs.so.1", map[string]*function{
		"__errno_location": &lib.errnoLocation, "ibv_fork_init": &lib.forkInit,
		"ibv_get_device_list": &lib.getDeviceList, "ibv_free_device_list": &lib.freeDeviceList,
		"ibv_get_device_guid": &lib.getDeviceGUID,
		"ibv_open_device":     &lib.openDevice, "ibv_close_device": &lib.closeDevice,
		"ibv_query_device": &lib.queryDevice, "ibv_query_port": &lib.queryPort,
		"ibv_query_gid": &lib.queryGID, "ibv_query_pkey": &lib.queryPKey,
		"ibv_get_async_event": &lib.getAsyncEvent, "ibv_ack_async_event": &lib.ackAsyncEvent,
		"ibv_alloc_pd": &lib.allocPD, "ibv_dealloc_pd": &lib.deallocPD,
		"ibv_reg_mr": &lib.regMR, "ibv_dereg_mr": &lib.deregMR,
		"ibv_create_comp_channel": &lib.createCompChannel, "ibv_destroy_comp_channel": &lib.destroyCompChannel,
		"ibv_create_cq": &lib.createCQ, "ibv_resize_cq": &lib.resizeCQ, "ibv_destroy_cq": &lib.destroyCQ,
		"ibv_get_cq_event": &lib.getCQEvent, "ibv_ack_cq_events": &lib.ackCQEvents,
		"ibv_create_srq": &lib.createSRQ, "ibv_modify_srq": &lib.modifySRQ, "ibv_destroy_srq": &lib.destroySRQ,
		"ibv_create_qp": &lib.createQP, "ibv_modify_qp": &lib.modifyQP,
		"ibv_query_qp": &lib.queryQP, "ibv_destroy_qp": &lib.destroyQP,
	})
	if err != nil {
		return err
	}
	findOptional(verbs, map[string]*function{
		"ibv_get_device_index": &lib.getDeviceIndex, "ibv_is_fork_initialized": &lib.isForkInitialized,
		"ibv_reg_mr_iova2": &lib.regMRIOVA2, "ibv_query_ece": &lib.queryECE, "ibv_set_ece": &lib.setECE,
	})

	manager, err := openLibrary("librdmacm.so.1", map[string]*function{
		"rdma_create_event_channel": &lib.createEventChannel, "rdma_destroy_event_channel": &lib.destroyEventChannel,
		"rdma_get_cm_event": &lib.getEvent, "rdma_ack_cm_event": &lib.ackEvent,
		"rdma_create_id": &lib.createID, "rdma_destroy_id": &lib.destroyID,
		"rdma_set_option": &lib.setOption, "rdma_bind_addr": &lib.bindAddr, "rdma_listen": &lib.listen,
		"rdma_resolve_addr": &lib.resolveAddr, "rdma_resolve_route": &lib.resolveRoute,
		"rdma_init_qp_attr": &lib.initQPAttr, "rdma_connect": &lib.connect, "rdma_establish": &lib.establish,
		"rdma_accept": &lib.accept, "rdma_reject": &lib.reject,
		"rdma_notify": &lib.notify, "rdma_disconnect": &lib.disconnect,
	})
	if err == nil {
		findOptional(manager, map[string]*function{"rdma_get_remote_ece": &lib.getRemoteECE, "rdma_set_local_ece": &lib.setLocalECE})
	}
	return err
}

// findOptional leaves the address zero where an older rdma-core lacks a function.
func findOptional(library uintptr, functions map[string]*function) {
	for symbol, f := range functions {
		f.name = symbol
		f.addr, _ = purego.Dlsym(library, symbol)
	}
}

func openLibrary(name string, functions map[string]*function) (uintptr, error) {
	runtime.LockOSThread() // the message of a failure belongs to the thread
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		// The loader's words add nothing for a library that is simply absent.
		if text := err.Error(); strings.HasPrefix(text, name+":") && strings.HasSuffix(text, "No such file or directory") {
			return 0, unlessOutOfDescriptors(hostLacks("cannot load %s", name))
		}
		return 0, unlessOutOfDescriptors(hostLacks("cannot load %s: %w", name, err))
	}
	for symbol, f := range functions {
		f.name = symbol
		if f.addr, err = purego.Dlsym(handle, symbol); err != nil {
			return 0, unavailable("%s lacks %s: install a newer rdma-core", name, symbol)
		}
	}
	return handle, nil
}

// call is for functions that cannot fail.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) uintptr {
	result, _, _ := purego.SyscallN(f.addr, args...)
	return result
}

// invoke returns the result and errno, which belongs to the thread.
func (f *function) invoke(args []uintptr) (uintptr, syscall.Errno) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	errno := at[int32](lib.errnoLocation.call())
	*errno = 0
	result, _, _ := purego.SyscallN(f.addr, args...)
	return result, syscall.Errno(*errno)
}

// create is for functions that return an object or NULL.
//
//go:uintptrescapes
func (f *function) create(args ...uintptr) (uintptr, error) {
	object, errno := f.invoke(args)
	if object != 0 {
		return object, nil
	}
	if errno == 0 {
		errno = syscall.EINVAL
	}
	return 0, f.failure(errno)
}

// run is for functions that return zero, or else an error number or -1.
//
//go:uintptrescapes
func (f *function) run(args ...uintptr) error {
	result, errno := f.invoke(args)
	if int32(result) == 0 {
		return nil
	}
	if int32(result) != -1 || errno == 0 {
		errno = errnoOf(int32(result))
	}
	return f.failure(errno)
}

// newPollFile hands a duplicate of a library's descriptor to Go's poller, so that
// each side closes its own.
func newPollFile(fd int32, name string) (pollfile.File, error) {
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return pollfile.File{}, os.NewSyscallError("fcntl", err)
	}
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return pollfile.File{}, limit.ExplainDescriptors(os.NewSyscallError("fcntl", err))
	}
	return pollfile.New(duplicate, name)
}

// errnoOf reads an error number, which some drivers negate.
func errnoOf(result int32) syscall.Errno { return syscall.Errno(max(result, -result)) }

// at views memory outside the Go heap.
func at[T any](addr uintptr) *T { return *(**T)(unsafe.Pointer(&addr)) }

// addrOf is the address of memory that does not move: any but a goroutine's stack.
func addrOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }
