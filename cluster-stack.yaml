# What cluster.yaml needs before `ray up`. Its nodes look this stack up as `pico-ray`. docs/aws.md has the commands.
AWSTemplateFormatVersion: "2010-09-09"
Description: The security group, roles and storage of the pico-ray cluster

Parameters:
  Vpc:
    Type: AWS::EC2::VPC::Id
    Description: The subnet's VPC
  Subnet:
    Type: AWS::EC2::Subnet::Id
    Description: A public subnet in the availability zone of cluster.yaml
  SshFrom:
    Type: String
    Default: 0.0.0.0/0
    AllowedPattern: '(\d{1,3}\.){3}\d{1,3}/\d{1,2}'
    Description: The addresses that may reach SSH, as a CIDR block

Resources:
  # Ray adds no rule to a group that already has one, so both of its usual rules are here.
  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupName: pico-ray
      GroupDescription: The nodes and file system of pico-ray
      VpcId: !Ref Vpc
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: !Ref SshFrom}
  TrafficWithinGroup:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: !Ref SecurityGroup
      SourceSecurityGroupId: !Ref SecurityGroup
      IpProtocol: "-1"

  FileSystem:
    Type: AWS::EFS::FileSystem
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      Encrypted: true
      # In the default mode, a small file system is a slow one.
      ThroughputMode: elastic
      FileSystemTags:
        - {Key: Name, Value: pico-ray}
  MountTarget:
    Type: AWS::EFS::MountTarget
    Properties:
      FileSystemId: !Ref FileSystem
      SubnetId: !Ref Subnet
      SecurityGroups: [!Ref SecurityGroup]

  # CloudFormation names it, so that a retained bucket does not block the next deployment.
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      # A node that is lost while it writes a checkpoint leaves billed parts behind.
      LifecycleConfiguration:
        Rules:
          - {Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}

  StoragePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole, !Ref WorkerRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: FindTheFileSystem
            Effect: Allow
            Action: [cloudformation:DescribeStacks]
            Resource: [!Ref AWS::StackId]
          - Sid: ListTheBucket
            Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: [!GetAtt Bucket.Arn]
          - Sid: UseItsObjects
            Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: [!Sub "${Bucket.Arn}/*"]

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: pico-ray-worker
      Roles: [!Ref WorkerRole]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: pico-ray-head
      Roles: [!Ref HeadRole]
  AutoscalerPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [!Ref HeadRole]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ListNodes
            Effect: Allow
            Action: [ec2:DescribeInstances]
            Resource: ["*"]
          # Ray tags each node with the cluster_name of cluster.yaml.
          - Sid: LaunchNodes
            Effect: Allow
            Action: [ec2:RunInstances]
            Resource: [!Sub "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"]
            Condition:
              StringEquals: {"aws:RequestTag/ray-cluster-name": pico-ray}
          - Sid: UseWhatALaunchNeeds
            Effect: Allow
            Action: [ec2:RunInstances]
            Resource:
              - !Sub arn:aws:ec2:${AWS::Region}:*:image/*
              - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*
              - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*
              - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${SecurityGroup}
              - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*
              - !Sub arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:volume/*
          - Sid: TagAtLaunch
            Effect: Allow
            Action: [ec2:CreateTags]
            Resource: [!Sub "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"]
            Condition:
              StringEquals: {"ec2:CreateAction": RunInstances}
          - Sid: ManageNodes
            Effect: Allow
            Action: [ec2:CreateTags, ec2:TerminateInstances]
            Resource: [!Sub "arn:aws:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"]
            Condition:
              StringEquals: {"aws:ResourceTag/ray-cluster-name": pico-ray}
          - Sid: ResolveTheImage
            Effect: Allow
            Action: [ssm:GetParameters]
            Resource: [!Sub "arn:aws:ssm:${AWS::Region}:*:parameter/aws/service/deeplearning/*"]
          - Sid: GiveWorkersTheirRole
            Effect: Allow
            Action: [iam:PassRole]
            Resource: [!GetAtt WorkerRole.Arn]
            Condition:
              StringEquals: {"iam:PassedToService": ec2.amazonaws.com}

Outputs:
  Bucket:
    Description: The S3 bucket that every node can read and write
    Value: !Ref Bucket
  FileSystemHost:
    Description: What every node mounts at /mnt/shared
    Value: !Sub ${FileSystem}.efs.${AWS::Region}.amazonaws.com
