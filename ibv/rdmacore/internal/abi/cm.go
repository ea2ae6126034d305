package abi

import "structs"

// EventChannel carries the events of connection ids.
type EventChannel struct {
	_  structs.HostLayout `c:"rdma_event_channel"`
	FD int32              `c:"fd"`
}

// Sockaddr holds an IPv4 or IPv6 socket address.
type Sockaddr struct {
	_      structs.HostLayout `c:"sockaddr_storage"`
	_      [0]uint64
	Family uint16 `c:"ss_family"`
	Data   [126]byte
}

// ID is a listener or one end of a connection.
type ID struct {
	_         structs.HostLayout `c:"rdma_cm_id,prefix"`
	Verbs     *Context           `c:"verbs"`
	_         uintptr
	Token     uint64 `c:"context"`
	_         uintptr
	Local     Sockaddr `c:"route.addr.src_storage"`
	Remote    Sockaddr `c:"route.addr.dst_storage"`
	LocalGID  [16]byte `c:"route.addr.addr.ibaddr.sgid"`
	RemoteGID [16]byte `c:"route.addr.addr.ibaddr.dgid"`
	_         [3]uint64
	_         int32
	Port      uint8 `c:"port_num"`
}

// ConnParam is the terms of a request or its answer.
type ConnParam struct {
	_              structs.HostLayout `c:"rdma_conn_param"`
	Data           *byte              `c:"private_data"`
	DataLen        uint8              `c:"private_data_len"`
	ResponderDepth uint8              `c:"responder_resources"`
	InitiatorDepth uint8              `c:"initiator_depth"`
	FlowControl    uint8              `c:"flow_control"`
	Retry          uint8              `c:"retry_count"`
	RNRRetry       uint8              `c:"rnr_retry_count"`
	SRQ            uint8              `c:"srq"`
	QP             uint32             `c:"qp_num"`
}

// ECE is a vendor's options for a connection.
type ECE struct {
	_       structs.HostLayout `c:"ibv_ece"`
	Vendor  uint32             `c:"vendor_id"`
	Options uint32             `c:"options"`
	_       uint32
}

// CMEvent is returned by rdma_get_cm_event, and freed when acknowledged.
type CMEvent struct {
	_        structs.HostLayout `c:"rdma_cm_event,prefix"`
	ID       *ID                `c:"id"`
	Listener *ID                `c:"listen_id"`
	Type     int32              `c:"event"`
	Status   int32              `c:"status"`
	Param    ConnParam          `c:"param.conn"`
}
