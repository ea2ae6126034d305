package abi

import "structs"

// CommandHeader precedes each command that is written to the kernel's rdma_cm node.
type CommandHeader struct {
	_            structs.HostLayout `c:"rdma_ucm_cmd_hdr"`
	Command      uint32             `c:"cmd"`
	RequestSize  uint16             `c:"in"`
	ResponseSize uint16             `c:"out"`
}

// CreateIDRequest makes an id, which lasts until the node is closed.
type CreateIDRequest struct {
	_         structs.HostLayout `c:"rdma_ucm_create_id"`
	_         uint64
	Response  uint64 `c:"response"`
	PortSpace uint16 `c:"ps"`
	QPType    uint8  `c:"qp_type"`
	_         [5]byte
}

// CreateIDResponse answers a CreateIDRequest.
type CreateIDResponse struct {
	_  structs.HostLayout `c:"rdma_ucm_create_id_resp"`
	ID uint32             `c:"id"`
}

// BindRequest binds an id to an address, and so to a device's port.
type BindRequest struct {
	_        structs.HostLayout `c:"rdma_ucm_bind"`
	ID       uint32             `c:"id"`
	AddrSize uint16             `c:"addr_size"`
	_        uint16
	Addr     Sockaddr `c:"addr"`
}

// QueryRequest asks about an id.
type QueryRequest struct {
	_        structs.HostLayout `c:"rdma_ucm_query"`
	Response uint64             `c:"response"`
	ID       uint32             `c:"id"`
	Option   uint32             `c:"option"`
}

// QueryAddrResponse says what an id is bound to. Older kernels leave DeviceIndex as it was.
type QueryAddrResponse struct {
	_           structs.HostLayout `c:"rdma_ucm_query_addr_resp"`
	NodeGUID    uint64             `c:"node_guid"`
	Port        uint8              `c:"port_num"`
	_           [2]Sockaddr
	DeviceIndex int32 `c:"ibdev_index"`
}
