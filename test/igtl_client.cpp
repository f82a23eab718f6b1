// Prints each message from 127.0.0.1:PORT as a line of JSON, as OpenIGTLink's own library unpacks it. Text is in hex.
#include <cstdio>
#include <cstdlib>
#include <string>

#include <igtlClientSocket.h>
#include <igtlMessageHeader.h>
#include <igtlPointMessage.h>
#include <igtlPolyDataMessage.h>
#include <igtlStringMessage.h>
#include <igtlTransformMessage.h>

void text(const std::string& bytes) {
  putchar('"');
  for (unsigned char byte : bytes) printf("%02x", byte);
  putchar('"');
}

void print(igtl::TransformMessage* message) {
  igtl::Matrix4x4 m;
  message->GetMatrix(m);
  for (int i = 0; i < 4; i++) printf(",[%.9g,%.9g,%.9g,%.9g]", m[i][0], m[i][1], m[i][2], m[i][3]);
}

void print(igtl::StringMessage* message) {
  putchar(',');
  text(message->GetString());
}

void print(igtl::PointMessage* message) {
  for (int i = 0; i < message->GetNumberOfPointElement(); i++) {
    igtl::PointElement::Pointer point;
    message->GetPointElement(i, point);
    float p[3];
    igtlUint8 rgba[4];
    point->GetPosition(p);
    point->GetRGBA(rgba);
    printf(",[");
    text(point->GetName());
    printf(",[%.9g,%.9g,%.9g],%.9g,[%d,%d,%d,%d]]", p[0], p[1], p[2], point->GetRadius(), rgba[0], rgba[1], rgba[2], rgba[3]);
  }
}

void print(igtl::PolyDataMessage* message) {
  for (unsigned i = 0; i < message->GetPolygons()->GetNumberOfCells(); i++) {
    std::list<igtlUint32> corners;
    message->GetPolygons()->GetCell(i, corners);
    for (igtlUint32 corner : corners) {
      float p[3];
      message->GetPoints()->GetPoint(corner, p);
      printf(",%.3f,%.3f,%.3f", p[0], p[1], p[2]);
    }
  }
}

template <class Message>
void receive(igtl::ClientSocket* socket, igtl::MessageHeader* header) {
  typename Message::Pointer message = Message::New();
  message->SetMessageHeader(header);
  message->AllocatePack();
  if (socket->Receive(message->GetPackBodyPointer(), message->GetPackBodySize()) != message->GetPackBodySize()) exit(0);
  if (!(message->Unpack(1) & igtl::MessageHeader::UNPACK_BODY)) exit(3);  // A bad CRC or no body: Slicer would skip it.
  igtl::TimeStamp::Pointer stamp = igtl::TimeStamp::New();
  header->GetTimeStamp(stamp);
  printf("[\"%s\",", header->GetDeviceType());
  text(header->GetDeviceName());
  printf(",%.6f", stamp->GetTimeStamp());
  print(message);
  puts("]");
  fflush(stdout);
}

int main(int, char** arguments) {
  igtl::ClientSocket::Pointer socket = igtl::ClientSocket::New();
  if (socket->ConnectToServer("127.0.0.1", atoi(arguments[1])) != 0) return 2;
  while (true) {
    igtl::MessageHeader::Pointer header = igtl::MessageHeader::New();
    header->InitPack();
    if (socket->Receive(header->GetPackPointer(), header->GetPackSize()) != header->GetPackSize()) return 0;
    header->Unpack();
    const std::string type = header->GetDeviceType();
    if (type == "TRANSFORM") receive<igtl::TransformMessage>(socket, header);
    else if (type == "STRING") receive<igtl::StringMessage>(socket, header);
    else if (type == "POINT") receive<igtl::PointMessage>(socket, header);
    else if (type == "POLYDATA") receive<igtl::PolyDataMessage>(socket, header);
    else return 4;
  }
}
