// Package abi mirrors the structs and constants of libibverbs and librdmacm on
// 64-bit little-endian Linux.
//
// A field's tag is its name in C, and a struct's first tag names the struct.
// One marked "prefix" is allocated by C and only begins like its mirror. Run
// the tests with -tags rdmaheaders to hold all of it against the headers.
package abi

import "structs"

// Device is an adapter that can be opened.
type Device struct {
	_         structs.HostLayout `c:"ibv_device"`
	_         [2]uintptr
	_         int32
	Transport int32     `c:"transport_type"`
	Name      [64]byte  `c:"name"`
	NodeName  [64]byte  `c:"dev_name"`
	NodePath  [256]byte `c:"dev_path"`
	Path      [256]byte `c:"ibdev_path"`
}

// Context is an open device, with the entry points of the data path.
type Context struct {
	_           structs.HostLayout `c:"ibv_context,prefix"`
	Device      *Device            `c:"device"`
	_           [11]uintptr
	PollCQ      uintptr `c:"ops.poll_cq"`
	ReqNotifyCQ uintptr `c:"ops.req_notify_cq"`
	_           [7]uintptr
	PostSRQRecv uintptr `c:"ops.post_srq_recv"`
	_           [4]uintptr
	PostSend    uintptr `c:"ops.post_send"`
	PostRecv    uintptr `c:"ops.post_recv"`
	_           [5]uintptr
	CommandFD   int32 `c:"cmd_fd"`
	AsyncFD     int32 `c:"async_fd"`
	Vectors     int32 `c:"num_comp_vectors"`
}

// DeviceAttr is filled by ibv_query_device.
type DeviceAttr struct {
	_                 structs.HostLayout `c:"ibv_device_attr"`
	_                 [12]uint64
	VendorID          uint32 `c:"vendor_id"`
	_                 [2]uint32
	MaxQP             int32 `c:"max_qp"`
	MaxQPWR           int32 `c:"max_qp_wr"`
	_                 uint32
	MaxSGE            int32 `c:"max_sge"`
	MaxReadSGE        int32 `c:"max_sge_rd"`
	MaxCQ             int32 `c:"max_cq"`
	MaxCQE            int32 `c:"max_cqe"`
	_                 [2]int32
	MaxResponderDepth int32 `c:"max_qp_rd_atom"`
	_                 [2]int32
	MaxInitiatorDepth int32 `c:"max_qp_init_rd_atom"`
	_                 int32
	AtomicCap         int32 `c:"atomic_cap"`
	_                 [11]int32
	MaxSRQ            int32 `c:"max_srq"`
	MaxSRQWR          int32 `c:"max_srq_wr"`
	_                 [7]byte
	Ports             uint8 `c:"phys_port_cnt"`
}

// PortAttr is filled by ibv_query_port, whose symbol writes this much however
// the struct has grown since.
type PortAttr struct {
	_         structs.HostLayout `c:"ibv_port_attr,prefix"`
	State     int32              `c:"state"`
	_         int32
	ActiveMTU int32 `c:"active_mtu"`
	GIDs      int32 `c:"gid_tbl_len"`
	_         [4]uint32
	PKeys     uint16 `c:"pkey_tbl_len"`
	LID       uint16 `c:"lid"`
	_         [10]byte
	LinkLayer uint8 `c:"link_layer"`
	_         uint8
	CapFlags2 uint16 `c:"port_cap_flags2"`
}

// AsyncEvent is filled by ibv_get_async_event.
type AsyncEvent struct {
	_ structs.HostLayout `c:"ibv_async_event"`
	// Element is the address of a queue, or a port number in its low half.
	Element uintptr `c:"element"`
	Type    int32   `c:"event_type"`
}

// MR is a registered region.
type MR struct {
	_    structs.HostLayout `c:"ibv_mr"`
	_    [4]uintptr
	_    uint32
	LKey uint32 `c:"lkey"`
	RKey uint32 `c:"rkey"`
}

// CompChannel is a completion channel.
type CompChannel struct {
	_  structs.HostLayout `c:"ibv_comp_channel"`
	_  uintptr
	FD int32 `c:"fd"`
}

// WC is a work completion.
type WC struct {
	_         structs.HostLayout `c:"ibv_wc"`
	ID        uint64             `c:"wr_id"`
	Status    uint32             `c:"status"`
	Opcode    uint32             `c:"opcode"`
	VendorErr uint32             `c:"vendor_err"`
	Len       uint32             `c:"byte_len"`
	Immediate uint32             `c:"imm_data"`
	QP        uint32             `c:"qp_num"`
	_         [4]uint32
}

// SGE is a piece of a message.
type SGE struct {
	_    structs.HostLayout `c:"ibv_sge"`
	Addr uintptr            `c:"addr"`
	Len  uint32             `c:"length"`
	Key  uint32             `c:"lkey"`
}

// SendWR is a request on a send queue.
type SendWR struct {
	_          structs.HostLayout `c:"ibv_send_wr"`
	ID         uint64             `c:"wr_id"`
	Next       uintptr            `c:"next"`
	List       uintptr            `c:"sg_list"`
	Count      int32              `c:"num_sge"`
	Opcode     uint32             `c:"opcode"`
	Flags      uint32             `c:"send_flags"`
	Immediate  uint32             `c:"imm_data"`
	RemoteAddr uint64             `c:"wr.rdma.remote_addr,wr.atomic.remote_addr"`
	// KeyOrOperand is a READ's or WRITE's key, or an atomic's first operand.
	KeyOrOperand uint64 `c:"wr.atomic.compare_add,wr.rdma.rkey"`
	Swap         uint64 `c:"wr.atomic.swap"`
	AtomicKey    uint32 `c:"wr.atomic.rkey"`
	_            [7]uint64
}

// RecvWR is a request on a receive queue.
type RecvWR struct {
	_     structs.HostLayout `c:"ibv_recv_wr"`
	ID    uint64             `c:"wr_id"`
	Next  uintptr            `c:"next"`
	List  uintptr            `c:"sg_list"`
	Count int32              `c:"num_sge"`
}

// SRQAttr goes to ibv_modify_srq.
type SRQAttr struct {
	_      structs.HostLayout `c:"ibv_srq_attr"`
	MaxWR  uint32             `c:"max_wr"`
	MaxSGE uint32             `c:"max_sge"`
	Limit  uint32             `c:"srq_limit"`
}

// SRQInitAttr goes to ibv_create_srq.
type SRQInitAttr struct {
	_    structs.HostLayout `c:"ibv_srq_init_attr"`
	_    uintptr
	Attr SRQAttr `c:"attr"`
}

// QP is a queue pair.
type QP struct {
	_   structs.HostLayout `c:"ibv_qp,prefix"`
	_   [6]uintptr
	_   uint32
	Num uint32 `c:"qp_num"`
	// State is the library's own record, which may lag the device's.
	State int32 `c:"state"`
}

// QPInitAttr goes to ibv_create_qp, which writes back the sizes it granted.
type QPInitAttr struct {
	_          structs.HostLayout `c:"ibv_qp_init_attr"`
	_          uintptr
	SendCQ     uintptr `c:"send_cq"`
	RecvCQ     uintptr `c:"recv_cq"`
	SRQ        uintptr `c:"srq"`
	MaxSendWR  uint32  `c:"cap.max_send_wr"`
	MaxRecvWR  uint32  `c:"cap.max_recv_wr"`
	MaxSendSGE uint32  `c:"cap.max_send_sge"`
	MaxRecvSGE uint32  `c:"cap.max_recv_sge"`
	MaxInline  uint32  `c:"cap.max_inline_data"`
	Type       int32   `c:"qp_type"`
	SignalAll  int32   `c:"sq_sig_all"`
}

// AHAttr is the way to a peer.
type AHAttr struct {
	_            structs.HostLayout `c:"ibv_ah_attr"`
	_            [0]uint64
	GID          [16]byte `c:"grh.dgid"`
	_            uint32
	GIDIndex     uint8 `c:"grh.sgid_index"`
	HopLimit     uint8 `c:"grh.hop_limit"`
	TrafficClass uint8 `c:"grh.traffic_class"`
	_            uint8
	LID          uint16 `c:"dlid"`
	ServiceLevel uint8  `c:"sl"`
	_            [2]uint8
	IsGlobal     uint8 `c:"is_global"`
	Port         uint8 `c:"port_num"`
}

// QPAttr goes to ibv_modify_qp, with a mask of the fields that count.
type QPAttr struct {
	_              structs.HostLayout `c:"ibv_qp_attr"`
	State          int32              `c:"qp_state"`
	_              int32
	MTU            int32 `c:"path_mtu"`
	_              [2]uint32
	RecvPSN        uint32 `c:"rq_psn"`
	SendPSN        uint32 `c:"sq_psn"`
	PeerQP         uint32 `c:"dest_qp_num"`
	Access         uint32 `c:"qp_access_flags"`
	_              [5]uint32
	Path           AHAttr `c:"ah_attr"`
	_              AHAttr
	PKeyIndex      uint16 `c:"pkey_index"`
	_              [4]byte
	InitiatorDepth uint8 `c:"max_rd_atomic"`
	ResponderDepth uint8 `c:"max_dest_rd_atomic"`
	RNRTimer       uint8 `c:"min_rnr_timer"`
	Port           uint8 `c:"port_num"`
	AckTimeout     uint8 `c:"timeout"`
	Retry          uint8 `c:"retry_cnt"`
	RNRRetry       uint8 `c:"rnr_retry"`
	_              [2]uint8
	_              uint32
}
